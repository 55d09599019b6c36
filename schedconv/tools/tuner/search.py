"""Chooses what to try next: small changes to the decisions behind the best schedules so far."""

import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ...lang.schedule.schedule import Schedule
from ...search.auto.choices import Choice
from ...search.auto.design import Design

Settings: TypeAlias = Mapping[str, Hashable]
_Move: TypeAlias = tuple[str, Hashable]
_DROPPED = 1000.0  # a cost beyond any time's
_LEADERS = 4
_DRAWS = 24  # of several changes at once, for each leader and each proposal
# A change's score is a guess at the logarithm of the time that it leads to. These are its parts.
_RANK = 0.03  # for each better leader
_STEP = 0.015  # for each place that a number moves among its options
_COMPOUND = 0.005  # for each change after the first
_APART = 0.012  # for each decision between two changed ones: those made together act together
_FAILURE = 0.3  # the most that a change is taken to have cost, as when its schedule was dropped


@dataclass
class _Node:
    settings: Settings
    design: Design
    cost: float | None  # the logarithm of its time, once that is known


class Search:
    def __init__(self, design: Callable[[Settings], Design], seed: int | None = None) -> None:
        self._design, self._random = design, random.Random(seed)
        self._tried: set[frozenset[_Move]] = set()
        self._nodes: dict[Schedule, _Node] = {}
        self._costs: dict[Schedule, float] = {}
        self._edges: list[tuple[_Node, _Move, _Node]] = []  # the single changes that were made

    def settings(self, schedule: Schedule) -> dict[str, Hashable]:
        return dict(self._nodes[schedule].settings) if schedule in self._nodes else {}

    def tell(self, schedule: Schedule, microseconds: float | None) -> None:
        """Takes a candidate's time: None for one that was dropped."""
        self._costs[schedule] = math.log(microseconds) if microseconds else _DROPPED
        if node := self._nodes.get(schedule):
            node.cost = self._costs[schedule]

    def visit(self, settings: Settings) -> Schedule | None:
        """Makes these settings a place to search from. None if the rules give no schedule for them."""
        self._tried.add(frozenset(settings.items()))
        try:
            design = self._design(settings)
        except Exception:  # rules that fail on an odd mixture cost only that one
            return None
        taken = {name: choice.value for name, choice in design.choices.items() if name in settings}
        self._nodes.setdefault(design.schedule, _Node(taken, design, self._costs.get(design.schedule)))
        return design.schedule

    def propose(self) -> Schedule | None:
        """The schedule of the most promising untried settings. It may be an earlier one. None if nothing is left."""
        nodes = list(self._nodes.values())
        known = sorted(((node.cost, node) for node in nodes if node.cost is not None), key=lambda each: each[0])
        if nodes and nodes[0].cost is None:  # the first is taken to be the best until it is timed
            known.insert(0, (known[0][0] if known else 0, nodes[0]))
        # What each change did to the time, when it was last made alone.
        effects = {
            move: min(new.cost - old.cost, _FAILURE)
            for old, move, new in self._edges
            if new.cost is not None and old.cost is not None and old.cost < _DROPPED
        }
        for start in range(0, len(known), _LEADERS):
            options = [
                (cost + _RANK * rank + score, node, moves)
                for rank, (cost, node) in enumerate(known[start : start + _LEADERS])
                for score, moves in self._changes(node, effects)
            ]
            for _, node, moves in sorted(options, key=lambda option: option[0]):
                if frozenset((settings := {**node.settings, **dict(moves)}).items()) not in self._tried:
                    if (schedule := self.visit(settings)) is None:
                        return node.design.schedule
                    if len(moves) == 1:
                        self._edges.append((node, moves[0], self._nodes[schedule]))
                    return schedule
        return None

    def _changes(self, node: _Node, effects: Mapping[_Move, float]) -> Iterator[tuple[float, Sequence[_Move]]]:
        """Changes with their scores: every single one, every two steps in neighbouring decisions, and some others."""
        choices = node.design.choices
        order = {name: n for n, name in enumerate(choices)}
        steps = {(name, o): _steps(c, o) for name, c in choices.items() for o in c.options if o != c.value}
        for move, count in steps.items():
            yield _STEP * count + effects.get(move, 0), [move]
        # To hold a decision is to keep it from adapting to the other change.
        steps |= {(name, choice.value): 2 for name, choice in choices.items() if name not in node.settings}
        near = [move for move, count in steps.items() if count == 1]
        groups: list[Sequence[_Move]] = [(a, b) for a in near for b in near if 0 < order[b[0]] - order[a[0]] <= 2]
        weights = [(4 if effects.get(move, 0) < -_STEP else 1) / count**2 for move, count in steps.items()]
        for _ in range(_DRAWS if steps else 0):
            drawn = self._random.choices(list(steps), weights, k=self._random.choice((2, 2, 3)))
            groups.append(list(dict(drawn).items()))
        for moves in (moves for moves in groups if len(moves) > 1):
            places = [order[name] for name, _ in moves]
            score = _COMPOUND * (len(moves) - 1) + _APART * min(max(places) - min(places) - len(moves) + 1, 3)
            # That a change was bad alone says little of it in company.
            yield score + sum(_STEP * steps[m] + min(effects.get(m, 0) / 2, 0) for m in moves), moves


def _steps(choice: Choice, option: Hashable) -> int:
    if all(isinstance(each, int) for each in choice.options):
        return abs(choice.options.index(option) - choice.options.index(choice.value))
    return 1
