"""Whether an adapting job's student ranks programs better than the model that the job started from."""

from __future__ import annotations

from msgspec import Struct

FEWEST_PROGRAMS = 12  # with fewer, the margin itself is mostly chance


class StudentComparison(Struct, frozen=True):
    """How two models rank the measurements that the host held back from training.

    An accuracy is the share of a program's pairs with the others of its task that a model puts in the right order, as
    a mean over the programs. Chance gets 0.5.
    """

    replaced: bool  # if not, no trained student won, and the job gives the model that it started from
    programs: int = 0
    tasks: int = 0
    before: float = 0.5  # the accuracy of the model that the job started from
    after: float = 0.5  # that of the job's student
    margin: float = 0.0  # two standard errors of their difference

    def describe(self) -> str:
        """Give the verdict and its figures in one line."""
        evidence = f"{self.programs:,} held-back measurement{'' if self.programs == 1 else 's'}"
        too_few = self.programs < FEWEST_PROGRAMS
        if not self.replaced:
            cause = f"with {evidence}, there were too few to tell" if too_few else f"none beat it on {evidence}"
            return f"the student is still the one that the job started from: {cause}"
        if too_few:
            return f"with {evidence}, there are too few to tell whether the new student is better; raise --ratio"
        gain = self.after - self.before
        if gain > self.margin:
            verdict = "better than"
        elif gain < -self.margin:
            verdict = "worse than"
        else:
            verdict = "not clearly better than"
        return (
            f"the new student is {verdict} the one that the job started from: on {evidence}, it puts "
            f"{self.after:.0%} of pairs in order against {self.before:.0%} "
            f"({100 * gain:+.1f} points, give or take {100 * self.margin:.1f})"
        )
