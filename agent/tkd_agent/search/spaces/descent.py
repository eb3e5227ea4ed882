"""Which tilings to measure next: fitted source schedules, and the student's walk over neighbouring tile sizes."""

from __future__ import annotations

import itertools
from typing import Callable, Dict, Generic, Hashable, Iterable, List, Protocol, Sequence, Tuple, TypeVar

import numpy as np

Tiling = TypeVar("Tiling", bound=Tuple[object, ...])

_BEAM, _STEPS = 3, 3
_A_STEP = 96  # tilings scored in one step, and of one kind of move
_NOISE = 0.03  # on a score, which is twice the logarithm of speed, so that a stalled task tries something else
_HOPELESS = 0.6  # below the score of the fastest measured tiling
_PER_SOURCE = 16


class Moves(Protocol[Tiling]):
    """What a descent needs to know of one task's tilings."""

    def neighbours(self, tiling: Tiling) -> Dict[str, List[Tiling]]:
        """Returns the tilings that are one move away, by the kind of move."""

    def canonical_key(self, tiling: Tiling) -> Hashable:
        """The key is equal for tilings that make the same kernel, so that only one is built."""

    def survives_pruning(self, tiling: Tiling) -> bool:
        """Says whether a tiling is worth a build."""


class Descent(Generic[Tiling]):
    """One round of descent. It remembers scores, and offers a tiling only if none like it was measured or offered."""

    def __init__(
        self,
        space: Moves[Tiling],
        scorer: Callable[[Sequence[Tiling]], np.ndarray],
        measured: Iterable[Tiling],
        prune: bool,
        rng: np.random.Generator,
        wanted: int = _PER_SOURCE,
    ) -> None:
        self._space, self._scorer, self._prune, self._rng = space, scorer, prune, rng
        self._per_list = max(wanted, _PER_SOURCE)
        self._taken = set(map(self._identity, measured))
        self.scores: Dict[Tiling, float] = {}

    def _identity(self, tiling: Tiling) -> Hashable:
        return self._space.canonical_key(tiling) if self._prune else tiling

    def ranked(self, tilings: Iterable[Tiling], most: int = 4 * _A_STEP) -> List[Tiling]:
        """Sorts the tilings best first, less the near-duplicates. Of more than `most`, a random few are scored."""
        wanted = (tiling for tiling in tilings if not self._prune or self._space.survives_pruning(tiling))
        distinct = list({self._identity(tiling): tiling for tiling in wanted}.values())
        distinct = [distinct[n] for n in self._rng.permutation(len(distinct))[:most]]
        fresh = [tiling for tiling in distinct if tiling not in self.scores]
        self.scores.update(zip(fresh, map(float, self._scorer(fresh))))
        noisy = np.array([self.scores[tiling] for tiling in distinct]) + self._rng.gumbel(0, _NOISE, len(distinct))
        return [distinct[n] for n in np.argsort(-noisy)]

    def walk(self, starts: Sequence[Tiling]) -> List[Tiling]:
        """Walks several moves from `starts` by the student's scores alone, and returns the best that it saw."""
        seen = self.ranked(starts)
        for _ in range(_STEPS):
            around = [near for t in seen[:_BEAM] for kind in self._space.neighbours(t).values() for near in kind]
            seen = self.ranked(seen[: 2 * self._per_list] + self.ranked(around, _A_STEP))
        return seen

    def around(self, fastest: Tiling) -> List[List[Tiling]]:
        """Ranks a measured tiling's neighbours. Each kind of move gets a list, because the student is blind to some."""
        kinds = [self.ranked(self._untried(kind), _A_STEP) for kind in self._space.neighbours(fastest).values()]
        return sorted(filter(None, (self.hopeful(kind, fastest) for kind in kinds)), key=lambda k: -self.scores[k[0]])

    def hopeful(self, scored: Iterable[Tiling], fastest: Tiling) -> List[Tiling]:
        """Keeps those that do not score far below the fastest measured tiling."""
        if fastest not in self.scores:
            self.scores[fastest] = float(self._scorer([fastest])[0])
        return [tiling for tiling in scored if self.scores[tiling] > self.scores[fastest] - _HOPELESS]

    def _untried(self, tilings: Iterable[Tiling]) -> List[Tiling]:
        return [tiling for tiling in tilings if self._identity(tiling) not in self._taken]

    def in_turn(self, sources: Sequence[Sequence[Tiling]]) -> List[Tiling]:
        """Offers the best untried tiling of each list, then the second best, and so on."""
        offered = []
        for turn in itertools.zip_longest(*(self._untried(source)[: self._per_list] for source in sources)):
            for tiling in filter(None, turn):
                if self._untried([tiling]):
                    self._taken.add(self._identity(tiling))
                    offered.append(tiling)
        return offered
