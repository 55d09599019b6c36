"""Picks from a costly test's matrix of parameters the few cases that still show every value of each."""

import random
from collections import defaultdict


def covering(cases, seed):
    """Some of the tuples, which between them have every value that any has at each place."""
    cases = random.Random(seed).sample(cases, len(cases))
    unseen, chosen = {value for case in cases for value in enumerate(case)}, set()
    while unseen:
        best = max(cases, key=lambda case: len(unseen.intersection(enumerate(case))))
        unseen.difference_update(enumerate(best))
        chosen.add(best)
    return chosen


def spare(items):
    """The cases of tests marked `matrix` that only `--exhaustive` runs. Those for a GPU are never among them."""
    tests = defaultdict(dict)
    for item in items:
        if item.get_closest_marker("matrix") and not item.get_closest_marker("gpu"):
            tests[item.nodeid.partition("[")[0]][tuple(item.callspec._idlist)] = item  # an id for each `parametrize`
    chosen = {name: covering(list(cases), name) for name, cases in tests.items()}
    return [item for name, cases in tests.items() for ids, item in cases.items() if ids not in chosen[name]]
