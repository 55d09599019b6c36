"""Makes a chain of stencils from its number, with a schedule that walks along one axis and keeps what it can."""

from random import Random

import numpy as np
from random_cases import Case

import schedconv as sc

MODES = ("constant", "nearest", "reflect", "mirror", "wrap")
SIZES = (1, 2, 3, 5, 7, 8, 9, 13, 16, 17, 23, 31, 32, 33)


def make_walk(name):
    random = Random(name)
    names = "zyx"[-random.choice((1, 2, 2, 2, 3)) :]
    funcs = _chain(random, names)
    schedule = _schedule(random, funcs, names)
    shape = [random.choice(SIZES[: 8 if len(names) == 3 else None]) for _ in names]
    data = np.random.default_rng(random.randrange(2**16)).integers(0, 8, shape).astype(funcs[0].dtype)
    return Case(funcs[-1], schedule, random.choice(("sm_90", "sm_75")), {"image": data})


def _chain(random, names):
    sizes = [sc.sizes(f"{name.upper()} unused")[0] for name in names]
    dtype = random.choice(("float32", "float32", "int16", "float64"))
    funcs, usual = [sc.Input("image", tuple(sizes), dtype)], random.choice(MODES)
    *axes, k = sc.axes(**dict(zip(names, sizes)), k=3)
    for n in range(random.choice((1, 2, 2, 3, 3, 4))):
        func, mode = sc.Func(f"f{n}"), usual if random.random() < 0.7 else random.choice(MODES)
        source = sc.border(funcs[-1], mode, **{"value": 1} if mode == "constant" else {})
        strides = [random.choice((1,) * 12 + (2, -1)) for _ in axes]
        reach = [random.choice((0, 1, 1, 2, 3)) for _ in axes]

        def place(strides=strides, reach=reach):
            ends = (size - 1 if stride < 0 else 0 for size, stride in zip(sizes, strides))
            return [a * s + end + random.randint(-r, r) for a, s, r, end in zip(axes, strides, reach, ends)]

        if random.random() < 0.3:
            at = place()
            at[random.randrange(len(at))] += k
            value = sc.sum(source[tuple(at)] * (k + 1), k)
        else:
            value = sum(source[tuple(place())] * (tap + 1) for tap in range(3))
        if n and random.random() < 0.2:
            value += sc.border(random.choice(funcs[:-1]), mode)[tuple(place())]
        func[tuple(axes)] = sc.cast(value, dtype)
        funcs.append(func)
    return funcs


def _schedule(random, funcs, names):
    along, schedule, per = random.choice(names), sc.Schedule(), None
    space = random.choice(("shared", "shared", "registers"))
    tile = {name: random.choice((1, 2, 3, 4, 8) if len(names) < 3 else (1, 2, 4)) for name in names}
    blocks = [f"{name}_block" for name in names if name != along]
    if not blocks or random.random() < 0.8:
        schedule = schedule.split(
            along, tile[along] * random.choice((2, 3, 5)) + random.choice((0, 0, 0, 1)), outer="strip"
        )
        blocks.append("strip")
    for name in names:
        schedule = schedule.split(name, tile[name], outer="step" if name == along else f"{name}_block")
    schedule = schedule.blocks(*blocks)
    if threads := [name for name in names if space == "shared" or name != along]:
        schedule = schedule.threads(*threads)
        if random.random() < 0.5:
            schedule = schedule.per_thread(**{name: random.choice((1, 2, 4)) for name in threads[-2:]})
        elif space == "shared" and threads[0] != along and random.random() < 0.4:
            per = threads[0]
    if random.random() < 0.2:
        schedule = schedule.persist()
    if random.random() < 0.2:
        schedule = schedule.unroll("step", by=2)

    def options(space):
        return {"at": "step", "keep": random.random() < 0.85, **({"per": per} if space == "shared" else {})}

    spaces = [space] * len(funcs)
    if space == "registers" and random.random() < 0.3:
        cut = random.randrange(len(funcs))
        spaces[:cut] = ["shared"] * cut
    feed = random.choice(("kept", "kept", "ring", "outside", "none"))
    layout = {"vector": random.choice((None, None, 1))}
    if spaces[0] == "shared":
        layout |= {"copy": random.choice((None, "async")), "pad": random.choice((None, None, 1, 4))}
        layout |= {"order": random.sample(range(len(names)), len(names))} if random.random() < 0.2 else {}
    if feed == "kept":
        schedule = schedule.stage("image", spaces[0], **options(spaces[0]), **layout)
    elif feed == "ring":
        schedule = schedule.stage("image", "shared", at="step", per=per, copy=random.choice((None, "bulk")))
        schedule = schedule.pipeline("step", random.choice((2, 3)))
    elif feed == "outside" and "strip" in blocks:
        schedule = schedule.stage("image", "shared")
    for n in range(1, len(funcs) - 1):
        schedule = schedule.on(funcs[n]).compute_at(spaces[n], **options(spaces[n]))
        if spaces[n] == "shared" and not per and random.random() < 0.5:
            wide = random.choice((1, 3, 4, 4))
            schedule = schedule.per_thread(**{name: random.choice((1, 2, 3)) for name in names[:-1]}, x=wide)
            schedule = schedule.vectorize("x") if wide == 4 and random.random() < 0.5 else schedule
            schedule = schedule.stage(funcs[n - 1], "registers") if random.random() < 0.5 else schedule
    return schedule
