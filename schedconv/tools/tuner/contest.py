"""Keeps the workers busy, ranks what they build, and times the best few again."""

import math
import statistics
import time
from collections.abc import Callable

from ...lang.schedule.schedule import Schedule
from .build import Built, Fate
from .judge import HOPELESS, Entry, Judge
from .search import Search
from .workers import Workers

clock = time.monotonic
_FINALISTS, _ROUNDS = 6, 7
_FINAL_SHARE = 0.15  # of the whole time, at most
_CLOSING_SECONDS = 0.4  # for ending the workers
_MODEL_ERROR = 3  # how many times slower than a finalist the model must call a candidate, to prune it
_TIE = 0.995  # a newcomer must take less than this share of a starter's time


class Contest:
    """Builds, checks and times candidates.

    `starters` are the automatic schedule, the stored one and the user's. They are never pruned.
    """

    def __init__(self, search: Search, workers: Workers, depth: int, end: float) -> None:
        """`depth` is how many candidates to keep under way."""
        self._search, self._workers, self._depth = search, workers, depth
        self._end, self._most_reserved = end, _FINAL_SHARE * (end - clock())
        self._sent: set[Schedule] = set()
        self._judging = 0.0  # the seconds that one takes, of late
        self.starters: set[Schedule] = set()
        self.finalists: list[Entry] = []  # best first
        self.fates: dict[Schedule, Fate] = {}
        self.problems: list[str] = []

    def start(self, schedule: Schedule) -> None:
        self.starters.add(schedule)
        self._send(schedule, math.inf)

    def fill(self) -> bool:
        """Whether anything may be left to try."""
        for _ in range(self._depth):
            if self.pending() >= self._depth or self._left() <= 0:
                break
            if (schedule := self._search.propose()) is None:
                return False
            self._send(schedule, self._most_modelled())
        return True

    def run(self, judge: Judge | None, show: Callable[[], None]) -> None:
        """Judges candidates until the time or the candidates run out. On a CPU it times none while others build."""
        waiting: list[tuple[Schedule, Built]] = []
        while (left := self._left()) > 0:
            more = self.fill()
            if not (more or self.pending()):
                return
            if answer := self._workers.answer(0 if more and self.pending() < self._depth else min(left, 0.1)):
                waiting.append(answer)
            if not judge or not judge.shares_cores or len(waiting) == self.pending():
                while waiting and (len(waiting) == 1 or self._left() > 0 or not self.finalists):
                    self._rank(*waiting.pop(0), judge)
            show()

    def settle(self, end: float) -> None:
        """Times the finalists in turn, as often as there is time for. The first times chose them, so they flatter."""
        entries = self._contenders()
        rounds: list[list[float]] = []
        seconds = sum(entry.seconds for entry in entries)
        while entries and len(rounds) < _ROUNDS and (start := clock()) + seconds < end:
            rounds.append([entry.stopwatch() for entry in entries if entry.stopwatch])
            seconds = clock() - start
            for entry, times in zip(entries, zip(*rounds)):
                entry.microseconds = statistics.median(times)

    def winner(self) -> Entry | None:
        return min(self.finalists, key=lambda e: e.microseconds * _TIE ** (e.schedule in self.starters), default=None)

    def _contenders(self) -> list[Entry]:
        return [e for e in self.finalists if e.stopwatch and e.microseconds < HOPELESS * self.finalists[0].microseconds]

    def pending(self) -> int:
        return len(self._sent) - len(self.fates)

    def _left(self) -> float:
        reserved = min(_ROUNDS * sum(entry.seconds for entry in self._contenders()), self._most_reserved)
        return self._end - clock() - reserved - self._judging - min(_CLOSING_SECONDS, self._most_reserved)

    def _most_modelled(self) -> float:
        """The modelled time past which a candidate is pruned, unless it would win if the model were right."""
        if not self.finalists:
            return math.inf
        modelled = max(entry.built.modelled for entry in self.finalists[:_FINALISTS])
        return max(_MODEL_ERROR * modelled, self.finalists[0].microseconds)

    def _send(self, schedule: Schedule, most_modelled: float) -> None:
        if schedule not in self._sent:
            self._sent.add(schedule)
            self._workers.submit(schedule, most_modelled)

    def _rank(self, schedule: Schedule, built: Built, judge: Judge | None) -> None:
        starter, start = schedule in self.starters, clock()
        found: Entry | Built = built
        if not starter and built.spilled_bytes > max((e.built.spilled_bytes for e in self.finalists), default=0):
            found = Built("pruned")
        elif built.fate == "ranked":
            best = self.finalists[0].microseconds if self.finalists else math.inf
            found = judge.admit(schedule, built, best) if judge else Entry(schedule, built, built.modelled)
        if isinstance(found, Entry):
            ranked = sorted([*self.finalists, found], key=lambda entry: entry.microseconds)
            self.finalists = [e for n, e in enumerate(ranked) if n < _FINALISTS or e.schedule in self.starters]
        elif problem := found.problem or (starter and found.refusal):
            self.problems.append(f"{found.fate}: {schedule}: {problem}")
        self.fates[schedule] = "ranked" if isinstance(found, Entry) else found.fate
        self._search.tell(schedule, found.microseconds if isinstance(found, Entry) else None)
        self._judging = (self._judging + clock() - start) / 2
