"""Guess the order in which a pass needs units, and turn the guess into an order of collectives.

Note [Passes]
A *need* is a unit to compute with, or a flat gradient to reduce. A *pass* is a run of different needs: usually a whole
forward or backward. The ranks agree on its *script* in one vote, and each then issues every collective of the script,
in order, whether it has the need or not. So a wrong guess costs traffic and another vote, never a wrong number.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

# Needs cross the wire in votes, so they are plain integers: unit u is u, and the reduce of flat f is ~f.
Need = int
# A need, and the flats whose gathers start when a rank gets to it.
Step = tuple[Need, tuple[int, ...]]

LOOKAHEAD = 2  # units whose gathers may be under way beyond the one that computes


def reduce_of(flat: int) -> Need:
    return ~flat


class Standing(NamedTuple):
    """What a script must know of a unit when the pass starts."""

    buffer: Hashable
    flats: tuple[int, ...]
    missing: tuple[int, ...]  # the flats that are not in the buffer now


def write_script(needs: Sequence[Need], standing: Callable[[int], Standing]) -> list[Step]:
    """Start each gather as soon as no earlier unit of the pass still needs its buffer."""
    units = [standing(need) for need in needs if need >= 0]
    gathers: list[tuple[int, ...]] = []
    overwritten: set[Hashable] = set()
    issued = 0
    for position in range(len(units)):
        started: list[int] = []
        while issued < min(len(units), position + LOOKAHEAD + 1):
            unit = units[issued]
            if any(earlier.buffer == unit.buffer for earlier in units[position:issued]):
                break
            started += unit.flats if unit.buffer in overwritten else unit.missing
            overwritten.add(unit.buffer)
            issued += 1
        gathers.append(tuple(started))
    in_order = iter(gathers)
    return [(need, next(in_order) if need >= 0 else ()) for need in needs]


class Routes:
    """Remembers the needs of earlier passes, by phase and first need."""

    def __init__(self) -> None:
        self.trail: dict[Need, None] = {}  # this pass's needs so far, in order
        self._phase: Hashable = None
        self._window = 0  # the length of this pass's last guess
        self._routes: dict[Hashable, _Route] = {}

    def has_seen(self, phase: Hashable, need: Need) -> bool:
        return need in self.trail and phase == self._phase

    def continues(self, phase: Hashable, need: Need) -> bool:
        return not self.trail or (phase == self._phase and need not in self.trail)

    def record(self, phase: Hashable, need: Need) -> None:
        self._phase = phase
        self.trail[need] = None

    def end_pass(self) -> None:
        if self.trail:
            self._routes.setdefault((self._phase, next(iter(self.trail))), _Route()).learn(list(self.trail))
            self.trail, self._window = {}, 0

    def known(self, phase: Hashable, first: Need) -> list[Need]:
        route = self._routes.get((phase, first))
        return route.needs if route else [first]

    def guess(self, need: Need, usual: Iterable[Need], *, missed: bool) -> list[Need]:
        """The needs from `need` on, which was just recorded.

        Off the known routes the guess follows `usual`, the model's order. It is short after a miss and doubles while it
        holds, so that what wrong guesses waste stays in proportion to what is used.
        """
        if len(self.trail) == 1 and (self._phase, need) in self._routes:
            return self.known(self._phase, need)
        self._window = 2 if missed else max(2, 2 * self._window)
        return [need, *islice((later for later in usual if later not in self.trail), self._window)]


class _Route:
    """The needs of the passes that start alike. A need that comes and goes stays in: skipping it costs no vote."""

    def __init__(self) -> None:
        self.needs: list[Need] = []
        self._patience: dict[Need, int] = {}  # passes that a need may miss; doubles each time it was dropped too soon
        self._absences: dict[Need, int] = {}

    def learn(self, seen: list[Need]) -> None:
        if seen == self.needs and not self._absences:
            return
        followers: dict[Need, list[Need]] = {need: [] for need in seen}
        absences, anchor = {}, seen[0]
        for need in self.needs:
            if need in followers:
                anchor = need
            elif (count := self._absences.get(need, 0) + 1) <= self._patience[need]:
                absences[need] = count
                followers[anchor].append(need)
        for need in set(seen).difference(self.needs):
            self._patience[need] = 2 * self._patience.get(need, 1)
        self.needs = [need for first, rest in followers.items() for need in (first, *rest)]
        self._absences = absences
