"""Lesson 14: a whole network, written in the language.

Caffe's LeNet reads handwritten digits. Each layer is a Func that reads the one before, so the network is one algorithm,
and the automatic schedule maps it to kernels. The weights come from train_lenet.py, which runs first if they are
missing. The digits are from MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges; training saw none of these.
"""

import numpy as np
import train_lenet
from train_lenet import torch

import schedconv as sc

(N,) = sc.sizes("N")


def parameters(layer: str, *shape: int) -> tuple[sc.Input, sc.Input]:
    return sc.Input(f"{layer}_weight", shape, "float32"), sc.Input(f"{layer}_bias", shape[:1], "float32")


def conv(name: str, maps: sc.Input | sc.Func, filters: int) -> sc.Func:
    _, channels, rows, columns = maps.shape
    weight, bias = parameters(name, filters, channels, 5, 5)
    n, f, y, x, c, ky, kx = sc.axes(n=N, f=filters, y=rows - 4, x=columns - 4, c=channels, ky=5, kx=5)
    layer = sc.Func(name)
    layer[n, f, y, x] = sc.sum(maps[n, c, y + ky, x + kx] * weight[f, c, ky, kx], (c, ky, kx)) + bias[f]
    return layer


def pool(name: str, maps: sc.Func) -> sc.Func:
    _, channels, rows, columns = maps.shape
    n, c, y, x, wy, wx = sc.axes(n=N, c=channels, y=rows // 2, x=columns // 2, wy=2, wx=2)
    layer = sc.Func(name)
    layer[n, c, y, x] = sc.max(maps[n, c, 2 * y + wy, 2 * x + wx], (wy, wx))
    return layer


digits = sc.Input("digits", (N, 1, 28, 28), "float32")
features = pool("pool2", conv("conv2", pool("pool1", conv("conv1", digits, 20)), 50))

# Flattening moves nothing: the first dense layer finds element k of 800 in 50 maps of 4 x 4.
n, f, k, j, i = sc.axes(n=N, f=500, k=800, j=10, i=10)
(weight1, bias1), (weight2, bias2) = parameters("dense1", 500, 800), parameters("dense2", 10, 500)
hidden, score = sc.Func("hidden"), sc.Func("score")
hidden[n, f] = sc.maximum(sc.sum(features[n, k // 16, k // 4 % 4, k % 4] * weight1[f, k], k) + bias1[f], 0)
score[n, j] = sc.sum(hidden[n, f] * weight2[j, f], f) + bias2[j]

# The softmax takes the top score off each, which keeps the powers finite.
top, total, probability = sc.Func("top"), sc.Func("total"), sc.Func("probability")
top[n] = sc.max(score[n, i], i)
total[n] = sc.sum(sc.exp(score[n, i] - top[n]), i)
probability[n, j] = sc.exp(score[n, j] - top[n]) / total[n]

if not train_lenet.WEIGHTS.exists():
    train_lenet.train()
weights = dict(np.load(train_lenet.WEIGHTS))
kernel = sc.compile(probability).bind(**{name.replace(".", "_"): array for name, array in weights.items()})
print(f"The automatic schedule has {len(kernel.schedule)} directives; kernel.schedule lists them.\n")

count = 50 if kernel.device == "simulator" else 1000
images, labels = (array[:count] for array in train_lenet.digits(held_out=True))
ours = kernel(digits=images[:, None])

model = train_lenet.lenet()
model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
theirs = model(torch.from_numpy(images[:, None])).softmax(1).detach().numpy()

np.testing.assert_allclose(ours, theirs, atol=1e-4)
np.testing.assert_array_equal(ours.argmax(1), theirs.argmax(1))
for name, answers in (("labels", labels), ("schedconv", ours.argmax(1)), ("PyTorch", theirs.argmax(1))):
    verdict = f"...  {np.sum(answers == labels)} of {count} right" if name != "labels" else "..."
    print(f"{name:10}", *answers[:25], verdict)
print(f"The probabilities differ from PyTorch's by {np.abs(ours - theirs).max():.1e} at most.")
