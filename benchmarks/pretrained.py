"""Shows photographs of scikit-image to pretrained classifiers of timm, by both ways in, and checks what they see.

pretrained.py [NAME...]   the weights are fetched from the Hugging Face hub
"""

import sys
import tempfile

import timm
import torch
from PIL import Image
from skimage import data

import schedconv.onnx

NAMES = "resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k", "efficientnet_b0.ra_in1k", "convnext_tiny.fb_in1k"
SUBJECTS = {"chelsea": range(281, 286), "coffee": (967,)}  # ImageNet's cats, and its espresso


def check(name: str) -> bool:
    place = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(name, pretrained=True).eval().to(place).requires_grad_(False)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([prepare(Image.fromarray(getattr(data, each)())) for each in SUBJECTS]).to(place)
    torch.compiler.reset()
    found = {"compile": torch.compile(model, backend="schedconv", options={"strict": True})(images)}
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, (images,), path := f"{folder}/model.onnx", dynamo=False)
        found["onnx"] = schedconv.onnx.load(path)(images)
    want, right = model(images), True
    for way, scores in found.items():
        classes = scores.argmax(1).tolist()
        right &= all(seen in wanted for seen, wanted in zip(classes, SUBJECTS.values()))
        print(f"{name} {way}: classes {classes}, {(scores - want).abs().max():.1e} from PyTorch's scores", flush=True)
    return right


if __name__ == "__main__":
    sys.exit(not all([check(name) for name in sys.argv[1:] or NAMES]))
