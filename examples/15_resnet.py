"""Lesson 15: a pretrained network, from an ONNX file.

`schedconv.onnx` turns a model's nodes into Funcs like those of lesson 14, with its weights bound. Batch normalisation
is folded into the weights, and ReLU and the residual sums into the convolutions, so there are far fewer kernels than
nodes. The profile has a row for each. The weights are fetched once from the Hugging Face hub.
"""

import argparse
from pathlib import Path

import numpy as np
import photos
import resnet_model

import schedconv as sc
from schedconv import onnx as sconnx

MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]  # ImageNet's colours
CATS = range(281, 286)  # its classes, from the tabby to the Egyptian


def usual_device() -> str:
    """The GPU; or else the CPU; or, with no C compiler either, the simulator."""
    one = sc.Func("one")
    one[()] = 1
    return sc.compile(one).device


def main() -> None:
    device = usual_device()
    side = 64 if device == "simulator" else 224
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="an image file of your own")
    parser.add_argument("--model", default="resnet18", help="resnet18, resnet50, or a safetensors file of a ResNet")
    parser.add_argument("--side", type=int, default=side, help="in pixels; default: %(default)s")
    options = parser.parse_args()
    if options.side < 32:
        parser.error("a ResNet halves the image five times, so --side is at least 32")

    image = (photos.square(options.photo, options.side) - MEAN) / DEVIATION
    path = resnet_model.write(options.model, options.side)

    net = sconnx.load(path, "float16" if device == "cuda" else "float32", device=device)  # a CPU has no tensor cores
    (probabilities,) = net(image[None])

    labels = net.metadata.get("labels", "").splitlines()
    print(f"{path} sees, in {options.side} x {options.side} pixels:")
    for n in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[n]:8.1%}  {labels[n] if labels else n}")
    if options.photo is None and options.model in resnet_model.PRETRAINED:
        assert probabilities.argmax() in CATS, "Chelsea is a cat"
    print(f"\n{net.profile(image[None])}")
    print(f"\nThe command line does the same: schedconv run {path} PHOTO --profile")


if __name__ == "__main__":
    main()
