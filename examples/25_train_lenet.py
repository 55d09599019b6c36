"""Lesson 25: training LeNet on handwritten digits, with the loss and all its gradients in one kernel.

The gradients are ordinary Funcs, so they get automatic schedules like any others. NumPy takes Adam's steps.
"""

import numpy as np
from train_lenet import digits

import schedconv as sc
from schedconv import library

BATCH, EPOCHS = 50, 5
SHAPES = {"w1": (20, 5, 5, 1), "w2": (50, 5, 5, 20), "w3": (500, 4, 4, 50), "w4": (10, 1, 1, 500)}
SHAPES |= {f"b{name[1]}": shape[:1] for name, shape in SHAPES.items()}
given = {name: sc.Input(name, shape, "float32") for name, shape in SHAPES.items()}
maps, labels = sc.Input("images", (BATCH, 28, 28, 1), "float32"), sc.Input("labels", (BATCH,), "int64")

for n in "1234":  # a dense layer is a convolution that covers its whole input
    then = library.relu if n == "3" else None
    maps = library.conv_layer(maps, given[f"w{n}"], given[f"b{n}"], layout="NHWC", then=then, name=f"layer{n}")
    maps = library.max_pool(maps, 2, layout="NHWC", name=f"pool{n}") if n in "12" else maps

(i, k), (top, guesses, loss) = sc.axes(i=BATCH, k=10), map(sc.Func, ("top", "guesses", "loss"))
top[i], guesses[i] = sc.max(maps[i, 0, 0, k], k), sc.argmax(maps[i, 0, 0, k], k)
right = sc.sum(maps[i, 0, 0, k], k, where=labels[i] == k)
loss[()] = sc.sum(sc.log(sc.sum(sc.exp(maps[i, 0, 0, k] - top[i]), k)) + top[i] - right, i) / BATCH
gradients = sc.gradient(loss, tuple(given.values()))

if __name__ == "__main__":
    train, random = sc.compile((loss, *gradients)), np.random.default_rng(0)
    weights = {
        name: random.normal(0, np.prod(shape[1:]) ** -0.5, shape) * (name[0] == "w") for name, shape in SHAPES.items()
    }
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    means, squares = ({name: np.zeros_like(array) for name, array in weights.items()} for _ in range(2))
    if train.device == "simulator":
        print("Training needs a GPU or a C compiler.")
        raise SystemExit
    (images, answers), steps = digits(held_out=False), 0
    for epoch in range(EPOCHS):
        losses = []
        for batch in random.permutation(len(images)).reshape(-1, BATCH):
            moved = np.roll(images[batch, :, :, None], random.integers(-1, 2, 2), (1, 2))  # since the digits are few
            value, *slopes = train(images=moved, labels=answers[batch], **weights)
            losses.append(value)
            rate = 2e-3 * min((steps := steps + 1) / 50, 1) * (1 - epoch / EPOCHS)
            for name, slope in zip(weights, slopes):
                means[name] += 0.1 * (slope - means[name])
                squares[name] += 0.01 * (slope**2 - squares[name])
                weights[name] -= rate * means[name] / (np.sqrt(squares[name]) + 1e-8)
        print(f"epoch {epoch + 1} of {EPOCHS}: loss {np.mean(losses):.3f}", flush=True)

    guess, (images, answers) = sc.compile(guesses).bind(**weights), digits(held_out=True)
    accuracy = np.mean(np.concatenate([guess(images=each) for each in images.reshape(-1, BATCH, 28, 28, 1)]) == answers)
    print(f"{accuracy:.1%} of the {len(answers):,} held-out digits are right.")
    assert accuracy >= 0.97
