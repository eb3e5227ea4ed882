"""Which builder works on which board's build. All of it is in memory: after a restart, the boards ask again."""

from __future__ import annotations

import logging
import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple, Union

from tkd_core.protocol import messages as m
from tkd_core.protocol.frames import Refused

LEASE_SECONDS = 10.0  # of a builder's silence, after which its builds go to another
SESSION_SECONDS = 60.0  # of a board's, after which they are dropped
OPEN_BUILDS = 1024  # of one board
_MOST_LEASES = 3  # of one build, before it is taken for what kills the builders

_log = logging.getLogger(__name__)

_Run = Tuple[str, str]  # a builder's name, and the token of its start


class _Lease(NamedTuple):
    token: str
    run: _Run
    slot: int
    renewed: float


@dataclass
class _Build:
    request: m.Build
    lease: Optional[_Lease] = None
    leases: int = 0
    step: str = ""
    answer: Optional[m.File] = None
    failure: Optional[str] = None

    @property
    def has_ended(self) -> bool:
        return self.answer is not None or self.failure is not None


@dataclass
class _Session:
    heard: float
    builds: Dict[str, _Build] = field(default_factory=dict)
    served: float = 0.0  # when it last got a builder


class Broker:
    """The broker queues the boards' builds, and leases them to builders. Sessions take turns.

    Only the server's thread calls it. `clock` gives the seconds for which the host has listened.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._offers: Dict[_Run, Tuple[m.Offer, float]] = {}  # each with when it was heard
        self._sessions: Dict[Tuple[str, str], _Session] = {}  # by board and token

    def has_news(self, request: Union[m.Collect, m.Fetch]) -> bool:
        """Say whether a request that may wait should be answered now."""
        if isinstance(request, m.Fetch):
            return self._next_for(request) is not None
        session = self._sessions.get((request.board, request.session))
        has_ended = session and any(build.has_ended for build in session.builds.values())
        return bool(request.done or has_ended) or request.slots != self._suiting(request.needs)[0]

    def queue(self, request: m.Build) -> None:
        """Queue a build, unless it has come before."""
        if (
            sum(len(each.builds) for (board, _), each in self._sessions.items() if board == request.board)
            >= OPEN_BUILDS
        ):
            raise Refused("busy", f"the board has {OPEN_BUILDS} open builds; collect some, and send it again")
        session = self._sessions.setdefault((request.board, request.session), _Session(self._clock()))
        session.builds.setdefault(request.token, _Build(request))

    def collect(self, request: m.Collect) -> m.Builds:
        """Forget the builds that a board is done with, and say how its others stand."""
        session = self._sessions.get((request.board, request.session)) or _Session(0)
        session.heard = self._clock()
        for token in request.done:
            session.builds.pop(token, None)
        builds = [m.BuildStatus(token, b.step, b.answer, b.failure) for token, b in session.builds.items()]
        slots, tvm = self._suiting(request.needs)
        return m.Builds(builds, slots, tvm, None if slots else self._lack(request.needs))

    def hear(self, offer: m.Offer) -> m.Wanted:
        """Take note of a builder, and renew its leases."""
        run, now, wanted = (offer.builder, offer.run), self._clock(), []
        if offer.slots and run not in self._offers:
            _log.info("builder %r is connected", offer.builder)
        self._offers[run] = offer, now
        for build, lease in self._leased():
            if lease.run == run and not offer.slots:  # which is no fault of the build's
                build.lease, build.leases = None, build.leases - 1
            elif lease.run == run and lease.token in offer.leases:
                build.lease, build.step = lease._replace(renewed=now), offer.leases[lease.token]
                wanted.append(lease.token)
        if not offer.slots:
            del self._offers[run]
        return m.Wanted(wanted)

    def lease(self, request: m.Fetch) -> m.Lease:
        """Give a slot the build that it has already, or else the next one that it can take."""
        found = self._next_for(request)
        if found is None:
            return m.Lease()
        session, build = found
        if build.lease is None:
            build.lease = _Lease(uuid.uuid4().hex, (request.builder, request.run), request.slot, self._clock())
            build.leases, session.served = build.leases + 1, self._clock()
        return m.Lease(build.lease.token, build.request.session, build.request.call)

    def deliver(self, request: m.Deliver) -> bool:
        """End a lease with its answer, and return False if nobody waits for that any more."""
        for build, lease in self._leased():
            if (lease.token, lease.run) == (request.lease, (request.builder, request.run)):
                build.lease, build.answer = None, request.answer
                return True
        return False

    def look_round(self) -> None:
        """Forget the silent builders and boards, and queue again what those builders had."""
        now = self._clock()
        for run, (_, heard) in list(self._offers.items()):
            if now > heard + LEASE_SECONDS:
                _log.info("builder %r is silent", run[0])
                del self._offers[run]
        self._sessions = {key: each for key, each in self._sessions.items() if now <= each.heard + SESSION_SECONDS}
        for build, lease in self._leased():
            if now > lease.renewed + LEASE_SECONDS:
                build.lease = None
                if build.leases >= _MOST_LEASES:
                    build.failure = (
                        f"{_MOST_LEASES} builders fell silent on it; see their logs, and their memory limits"
                    )

    def builders(self) -> List[m.BuilderStatus]:
        """List the builders that are connected."""
        busy = Counter(lease.run for _, lease in self._leased())
        offers = sorted(self._offers.items(), key=lambda item: item[0])
        return [
            m.BuilderStatus(each.builder, each.machines, each.tvm, each.slots, busy[run]) for run, (each, _) in offers
        ]

    def _leased(self) -> Iterator[Tuple[_Build, _Lease]]:
        builds = (build for session in self._sessions.values() for build in session.builds.values())
        return ((build, build.lease) for build in builds if build.lease)

    def _next_for(self, request: m.Fetch) -> Optional[Tuple[_Session, _Build]]:
        run = request.builder, request.run
        if run not in self._offers:
            return None
        sessions = sorted(self._sessions.values(), key=lambda session: session.served)
        builds = [(session, build) for session in sessions for build in session.builds.values() if not build.has_ended]
        own = ((s, b) for s, b in builds if b.lease and (b.lease.run, b.lease.slot) == (run, request.slot))
        free = ((s, b) for s, b in builds if not b.lease and _suits(self._offers[run][0], b.request.needs))
        return next(own, None) or next(free, None)

    def _suiting(self, needs: m.Needs) -> Tuple[int, str]:
        """A board that would take any TVM gets the one with the most slots."""
        slots: Counter[str] = Counter()
        for offer, _ in self._offers.values():
            if _suits(offer, needs):
                slots[offer.tvm] += offer.slots
        return max(((count, tvm) for tvm, count in slots.items()), default=(0, ""))

    def _lack(self, needs: m.Needs) -> str:
        offers = [offer for offer, _ in self._offers.values()]
        if not offers:
            return "the host has no builder; start one with `tkd-agent build`"
        if not (offers := [each for each in offers if each.source == needs.source]):
            return "the host's builders have another version of TKD; install the same one on them and on the board"
        if not any(needs.machine in each.machines for each in offers):
            return f"no builder has a C compiler for {needs.machine}; their logs say what to install"
        return f"no builder has TVM {needs.tvm}; start one that has"


def _suits(offer: m.Offer, needs: m.Needs) -> bool:
    return offer.source == needs.source and needs.machine in offer.machines and needs.tvm in ("", offer.tvm)
