"""Every request, and every reply. A request may be sent twice, and then does no more than it did once."""

from __future__ import annotations

from typing import Dict, List, Literal, Optional, Union

from msgspec import Meta, Struct
from typing_extensions import Annotated

from tkd_core.hardware.board import Board, Conditions
from tkd_core.hardware.device import Device
from tkd_core.jobs.profile import Profile
from tkd_core.jobs.specs import AdaptResult, AnyJob, Progress, TuneResult

LONGEST_TEXT = 4000  # characters of a note, a failure or a task's key

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
File = Annotated[List[Digest], Meta(max_length=4096)]  # its chunks, in order
Token = Annotated[str, Meta(pattern=r"\A[0-9A-Za-z._-]{1,64}\Z")]
Name = Annotated[str, Meta(min_length=1, max_length=255)]
Text = Annotated[str, Meta(max_length=LONGEST_TEXT)]
Count = Annotated[int, Meta(ge=0, lt=1 << 53)]
Seconds = Annotated[float, Meta(ge=0)]

Role = Literal["board", "client", "builder"]
State = Literal["queued", "running", "cancelling", "done", "failed", "cancelled"]
Code = Literal["malformed", "too_large", "forbidden", "busy", "invalid", "unknown", "missing", "unavailable", "failed"]
ENDED = "done", "failed", "cancelled"


class Message(Struct, frozen=True, kw_only=True, tag=str.lower):
    """Every request and reply is a message. Its `type` on the wire is its class's name in lower case, or its `tag`."""

    id: Count = 0  # a reply has its request's


class Failure(Struct, frozen=True):
    """A job has failed, and its command is to end with this code and message."""

    exit_code: int
    message: Text


class JobResult(Struct, frozen=True):
    """A job ends with this, which is its `outcome` on the wire. Of the first three, at most one is set."""

    tuned: Optional[TuneResult] = None
    adapted: Optional[AdaptResult] = None
    failure: Optional[Failure] = None
    account: Optional[Profile] = None


# From anyone.


class Ping(Message, frozen=True):
    """The sender asks whether the host lets it in. The reply is Welcome."""


class Have(Message, frozen=True):
    """The sender asks which chunks of a file it must put. The reply is Missing."""

    file: File


class Put(Message, frozen=True):
    """The sender uploads the chunk that is this message's data."""

    sha256: Digest


class Get(Message, frozen=True):
    """The sender asks for a chunk. The reply is Chunk."""

    sha256: Digest


class Records(Message, frozen=True):
    """The sender asks for a job's records that follow the first `after`. The reply is Page."""

    job: Token
    after: Count = 0


# From a client.


class Submit(Message, frozen=True):
    """A client queues a job, under an id of its own choosing. The reply is JobStatus, as it is to the next three."""

    job: Token
    spec: AnyJob
    models: List[File]  # and then a tuning job's samples; or the log to replay
    cost_model: File = []
    history: File = []  # a log of earlier measurements
    device: Optional[Name] = None  # a board, which stands for its kind; None: the only kind
    alone: bool = False  # no other board of that kind takes part
    patient: bool = True  # it waits for a board, and the wait does not count against its budget


class Follow(Message, frozen=True):
    """A client asks how its job stands."""

    job: Token


class Cancel(Message, frozen=True):
    """A client stops its job."""

    job: Token


class Release(Message, frozen=True):
    """A client no longer needs its ended job's library or bundle."""

    job: Token


class Status(Message, frozen=True):
    """A client asks for the whole host's state. The reply is HostStatus."""


# From a board.


class Work(Struct, frozen=True):
    """A board says this of its job in each hello."""

    job: Token
    seconds: Seconds = 0  # of the job's budget that are spent
    progress: Optional[Progress] = None
    searching: bool = False
    resting: List[Name] = []  # the team in which it has nothing left to do


class FromBoard(Message, frozen=True, kw_only=True):
    """Every request of a board has the board's name."""

    board: Name


class Hello(FromBoard, frozen=True, kw_only=True):
    """A board says once a second what it is and what it is doing. The reply is Orders."""

    agent: Token  # tells a restarted agent from a second one of the same name
    description: Board
    conditions: Conditions = Conditions()
    work: Optional[Work] = None
    spooled: Count = 0
    leaving: bool = False


class OfJob(FromBoard, frozen=True, kw_only=True):
    """Every other request of a board is about one job."""

    job: Token


class Take(OfJob, frozen=True, kw_only=True):
    """A board begins its job, with a new token for each start. The reply is Assignment."""

    token: Token


class Borrow(OfJob, frozen=True, kw_only=True):
    """A board asks for the warm start of its job's tasks. The reply is SourceSchedules."""

    device: Device
    tasks: Annotated[List[Text], Meta(max_length=2000)]


class Started(OfJob, frozen=True, kw_only=True):
    """A board says which device its job runs on, so that the host can choose a student."""

    device: Device


class Batch(OfJob, frozen=True, kw_only=True):
    """A board sends measured records, as a log in this message's data. The reply is Stored."""

    token: Token
    seconds: Seconds = 0
    conditions: Conditions = Conditions()


class Note(OfJob, frozen=True, kw_only=True):
    """A board has a line for the job's user."""

    token: Token
    text: Text


class Pool(OfJob, frozen=True, kw_only=True):
    """A board passes on programs on which a teacher can show its scores to a student."""

    file: File = []  # the unmeasured programs that an adapting job picks from


class Want(OfJob, frozen=True, kw_only=True):
    """The board waits for a student that has seen all of its batches."""

    token: Token


class Finish(OfJob, frozen=True, kw_only=True):
    """A board sends its job's result or failure."""

    outcome: JobResult
    file: File = []  # the library or the bundle
    tasks: List[Text] = []  # that it tuned


# From a board, for the host's builders.


class Needs(Struct, frozen=True):
    """A builder must have these to take a board's builds."""

    source: Digest  # of TKD's own code, since the calls between them are not part of the protocol
    machine: Name
    tvm: Text = ""  # empty for any


class OfSession(FromBoard, frozen=True, kw_only=True):
    """A board's builds belong to a session, which ends when the board no longer collects them."""

    session: Token
    needs: Needs


class Build(OfSession, frozen=True, kw_only=True):
    """A board queues one call for a builder."""

    token: Token
    call: File


class Collect(OfSession, frozen=True, kw_only=True):
    """A board asks how its builds stand. The reply is Builds, and waits a moment for news."""

    done: Annotated[List[Token], Meta(max_length=4096)] = []  # which the host may forget
    slots: Optional[Count] = None  # that the board knows of


# From a builder.


class FromBuilder(Message, frozen=True, kw_only=True):
    """Every request of a builder has its name, and a token that is new at each start."""

    builder: Name
    run: Token


class Offer(FromBuilder, frozen=True, kw_only=True):
    """A builder says once a second what it can build, and what it is building. The reply is Wanted."""

    source: Digest
    machines: Annotated[List[Name], Meta(max_length=16)]
    tvm: Text
    slots: Annotated[int, Meta(ge=0, le=1024)]  # 0 when it is stopping
    leases: Dict[Token, Text] = {}  # each with the step that it is at


class Fetch(FromBuilder, frozen=True, kw_only=True):
    """A builder asks for work for one of its slots. The reply is Lease, and waits a moment for some."""

    slot: Count


class Deliver(FromBuilder, frozen=True, kw_only=True):
    """A builder ends a lease. With no answer, it could not read the call, and the board sends that again."""

    lease: Token
    answer: File = []
    files: List[File] = []  # that the answer names


# From the host.


class Ok(Message, frozen=True):
    """The host has carried out the request, and committed it."""


class Error(Message, frozen=True):
    """The host refuses the request. The code says whether to send it again."""

    code: Code
    message: str


class Welcome(Message, frozen=True):
    """The host lets the sender in."""

    name: Optional[str]  # of the key, if the host has keys
    role: Optional[Role]


class Missing(Message, frozen=True):
    """The host lacks these chunks."""

    chunks: List[Digest]


class Chunk(Message, frozen=True):
    """The chunk that was asked for is this message's data."""


class Page(Message, frozen=True):
    """A job's next records are this message's data, as a log. `until` is the next request's `after`."""

    until: int


class JobStatus(Message, frozen=True, tag="job"):
    """The host says how one job stands. docs/protocol.md explains each field."""

    job: str
    owner: Optional[str]
    spec: AnyJob
    state: State
    boards: List[str]  # the first compiles
    seconds: float
    records: int
    progress: Optional[Progress]
    notices: List[str]
    outcome: JobResult
    file: File
    trouble: Optional[str] = None  # the host's
    submitted: Optional[float] = None  # by the host's clock, in seconds since 1970


class BoardStatus(Struct, frozen=True):
    """The host knows this of a board, from its last hello."""

    name: str
    kind: str
    online: bool
    description: Board
    conditions: Conditions
    job: Optional[str]
    spooled: int


class DeviceStatus(Struct, frozen=True):
    """The host has this much for a device."""

    device: Device
    records: int
    student: int  # its version; 0 is the shipped one


class BuilderStatus(Struct, frozen=True):
    """The host knows this of a builder, from its last offer."""

    name: str
    machines: List[str]
    tvm: str
    slots: int
    busy: int


class HostStatus(Message, frozen=True, tag="host"):
    """The host lists its boards, jobs, devices and builders, and says why it can do no work, if it cannot."""

    boards: List[BoardStatus]
    jobs: List[JobStatus]
    devices: List[DeviceStatus]
    trouble: Optional[str] = None
    builders: List[BuilderStatus] = []


class Student(Struct, frozen=True):
    """A job's newest student is the bundle in this file."""

    file: File
    answers: str = ""  # the token of the last Want that it satisfies


class Orders(Message, frozen=True):
    """The host tells a board what to work on."""

    job: Optional[Token] = None  # a board stops any other
    team: List[str] = []  # that shares the tasks; the first compiles
    resting: bool = False  # all the others of the team are
    shared: bool = False  # other boards have measured for the job
    student: Optional[Student] = None


class Assignment(Message, frozen=True):
    """The host gives a board its job's inputs."""

    spec: AnyJob
    models: List[File]
    history: File
    seconds: float  # that are spent


class SourceSchedules(Message, frozen=True, tag="loan"):
    """The host gives a job its warm start, from the schedule database."""

    file: File  # the records of those tasks, and the best of each other task
    settled: List[str]  # the tasks that an earlier job tuned, with as large a budget


class Stored(Message, frozen=True):
    """The host has committed a batch, but for the lines that it could not read."""

    skipped_lines: int


class BuildStatus(Struct, frozen=True):
    """One build of a session. It has ended if it has an answer or a failure."""

    token: Token
    step: str = ""
    answer: Optional[File] = None
    failure: Optional[str] = None


class Builds(Message, frozen=True):
    """The host lists all that a session has queued and not yet called done, and the builders that suit it."""

    builds: List[BuildStatus]
    slots: int
    tvm: str  # of those builders
    lack: Optional[str] = None  # why there are none


class Wanted(Message, frozen=True):
    """A builder may drop any lease of its offer but these."""

    leases: List[str]


class Lease(Message, frozen=True):
    """A builder's slot has this call to answer, unless `lease` is null."""

    lease: Optional[Token] = None
    session: Optional[Token] = None
    call: File = []


Building = Union[Build, Collect, Offer, Fetch, Deliver]
Spooled = Union[Started, Batch, Note, Pool, Want, Finish]
Request = Union[
    Ping, Have, Put, Get, Records, Submit, Follow, Cancel, Release, Status, Hello, Take, Borrow, Spooled, Building
]
Reply = Union[
    Ok, Error, Welcome, Missing, Chunk, Page, JobStatus, HostStatus, Orders, Assignment, SourceSchedules, Stored,
    Builds, Wanted, Lease,
]  # fmt: skip
