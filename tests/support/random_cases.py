"""Makes a whole case from its number: an algorithm, a schedule, an architecture and arguments."""

from dataclasses import dataclass
from random import Random

import numpy as np
from random_algorithms import Builder
from random_products import ProductBuilder
from random_workloads import WorkloadBuilder

import schedconv as sc
from schedconv.ir.hardware import ARCHS, round_up
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.tools import checking
from schedconv.tools.testing.matrix_author import MatrixAuthor
from schedconv.transforms.gradient import gradients_of
from schedconv.transforms.gradient.rules import is_continuous

WORDS = (("shared", "registers", "global"), ("constant", "parameter"), ("plain", "async", "bulk"))
MOST_STEPS = 400_000


@dataclass
class Case:
    func: object
    schedule: sc.Schedule | None  # None for the automatic one
    arch: str
    inputs: dict
    is_gradient: bool = False


def make_case(name, archs, more=()):
    """Three in ten have automatic schedules, and half of those are usual filters and layers."""
    random = Random(name)
    automatic, kind = random.random() < 0.3, random.random()
    if automatic and kind < 0.5:
        func = WorkloadBuilder(random.randrange).workload()
    else:
        func = (
            ProductBuilder(random.randrange).product() if kind > 0.88 else Builder(random.randrange, more).algorithm()
        )
    gradients = gradients_among(func, random) if random.random() < 0.3 else ()
    pipeline, arch = pipeline_of(func := gradients or func), random.choice(archs)
    schedule = None if automatic else MatrixAuthor(random.randrange, pipeline, ARCHS[arch]).write()
    for _ in range(random.choice((0, 0, 1, 1, 2, 3)) if schedule else 0):
        schedule = mutate(schedule, random)
    return Case(func, schedule, arch, make_inputs(pipeline, random), bool(gradients))


def gradients_among(func, random):
    """One or all of its gradients, if it has any."""
    pipeline = pipeline_of(func)
    outputs, inputs = ([b for b in buffers if is_continuous(b.dtype)] for buffers in (pipeline.outputs, pipeline.given))
    found = tuple(sc.Func._of(each) for each in gradients_of(outputs, inputs)[1] if each) if outputs else ()
    return random.choice((found, (random.choice(found),))) if found else ()


def mutate(schedule, random):
    """A slip such as a user makes. It reaches what the strategies would never write, legal or not."""
    calls = [[d.name, list(d.arguments), d.keywords] for d in schedule._directives]
    words = [v for _, values, options in calls for v in (*values, *options.values()) if isinstance(v, str)]
    words += [name for kind, _, options in calls if kind in ("tile", "per_thread") for name in options]

    def changed(value):
        if isinstance(value, tuple):
            return tuple(random.sample(value, max(len(value) - random.randrange(2), min(len(value), 1))))
        if isinstance(value, int):
            return random.choice((1, 2, value + 1, value * 2, max(value - 1, 1), 7))
        return random.choice(next((kind for kind in WORDS if value in kind), words))

    place, kind = random.randrange(len(calls)), random.choice(("drop", "move", "value", "value", "omit", "repeat"))
    _, values, options = calls[place]
    if kind == "drop" and len(calls) > 1:
        del calls[place]
    elif kind in ("move", "repeat"):
        calls.insert(random.randrange(len(calls)), calls.pop(place) if kind == "move" else calls[place])
    elif kind == "omit" and options:
        del options[random.choice(list(options))]
    elif values or options:
        holder, key = random.choice([(values, n) for n in range(len(values))] + [(options, key) for key in options])
        holder[key] = changed(holder[key])
    mutant = sc.Schedule()
    try:
        for name, values, options in calls:
            mutant = getattr(mutant, name)(*values, **options)
    except (sc.ScheduleError, TypeError):  # misspelt, or short of an argument
        return schedule
    return mutant


def make_inputs(pipeline, random):
    """Mostly of several tiles. Multiples of 4 and 16 reach the vector and bulk variants."""
    largest = checking.largest_size(pipeline)
    least = 1 if random.random() < 0.15 else largest // 3
    sizes = {size: random.randint(least, largest) for size in pipeline.sizes}
    while checking.simulator_steps(pipeline, sizes) > MOST_STEPS and max(sizes.values(), default=0) > 20:
        longest = max(sizes, key=sizes.get)
        sizes[longest] = sizes[longest] * 2 // 3
    for size in pipeline.sizes:
        sizes[size] = round_up(sizes[size], random.choice((1, 4, 1, 16) if size.name in "WK" else (1, 1, 1, 4)))
    inputs = checking.make_inputs(pipeline, sizes, {}, random.randrange(2**16))
    for buffer in pipeline.given:
        if buffer.shape and random.random() < 0.1:
            inputs[buffer.name] = off_alignment(inputs[buffer.name])
    return inputs


def off_alignment(array):
    moved = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    moved[...] = array
    return moved
