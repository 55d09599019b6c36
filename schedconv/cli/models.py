"""Loads an ONNX model for a command, and runs it for `schedconv run`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, optional
from ..ir.expr import Buffer
from ..lang.algorithm.pipeline import pipeline_of
from ..runtime.target import Device
from . import classes
from .inputs import Given, is_array
from .model_inputs import files_of, read_array, read_photos, read_shapes, shape_advice
from .outputs import check_targets, deliver
from .terminal import print_json, print_table, write

if TYPE_CHECKING:
    from ..onnx import Network

_TOP = 5
_MOST_PHOTOS = 64  # in one call, which bounds the GPU's memory
dtype_option = click.option(
    "--dtype", type=click.Choice(["float16", "bfloat16", "tf32", "float32"]), help="Model: the type to run in."
)
shape_option = click.option(
    "--shape", multiple=True, metavar="NAME=N,3,224,224", help="Model: fixes an input's open lengths."
)
batch_option = click.option(
    "--batch", type=click.IntRange(1), help="Model: the batch to choose its schedule for. Default: 1."
)
_OPTIONS = (
    click.option("--top", type=click.IntRange(1), help=f"Model: how many classes to print. Default: {_TOP}."),
    click.option("--labels", type=click.Path(path_type=Path), help="Model: its classes' names, one a line."),
    click.option("--mean", help="Model: taken off pixels from 0 to 1. Default: ImageNet's, or 0 for grey."),
    click.option("--std", help="Model: then divides them. Default: ImageNet's, or 1 for grey."),
    dtype_option,
    shape_option,
    click.option("--profile", is_flag=True, help="Model: also print what each kernel costs."),
)


@dataclass(frozen=True)
class ModelOptions:
    top: int | None
    labels: Path | None
    mean: str | None
    std: str | None
    dtype: str | None
    shape: tuple[str, ...]
    profile: bool

    def refuse(self, reason: str, *names: str) -> None:
        """Refuses the options: any of these that was given, or with no names any at all."""
        if given := next((name for name in names or vars(self) if getattr(self, name) not in (None, (), False)), None):
            raise ArgumentError(f"--{given} is for {reason}; leave it out")


def model_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def run_model(
    file: Path,
    words: Sequence[str],
    paths: Sequence[Path],
    options: ModelOptions,
    device: Device | None,
    arch: str | None,
    json: bool,
) -> None:
    net = _load(file, options.dtype, options.shape, device, arch)
    files, outputs = files_of(words, [each._buffer for each in net.inputs]), pipeline_of(net.outputs).outputs
    sources = [path for each in files.values() for path in each]
    check_targets(paths, outputs, [file, *sources])
    if not (photos := not all(map(is_array, sources))):
        options.refuse("photographs, and a .npy file goes in as it is", "mean", "std")
    labels = None
    if paths:
        options.refuse("the classes that are printed, and --output takes the scores instead", "top", "labels")
    elif len(files) == 1 and (count := _classes(outputs)):
        labels = classes.labels_for(count, options.labels, net.metadata.get("labels"))
        if photos and not all(length.fixed for length in next(iter(files)).shape[1:]):
            raise ArgumentError(f"{file} does not say what size of image it was trained on; {shape_advice(*files)}")
    else:
        options.refuse(f"a classifier, with one input and one row of scores, which {file} is not", "top", "labels")
        if photos and not json:
            raise ArgumentError(f"{file} is no classifier; say where the result goes, as in --output result.npy")

    batches = [
        read_array(each[0], buffer) if is_array(each[0]) else read_photos(each, buffer, options.mean, options.std)
        for buffer, each in files.items()
    ]
    arrays = [batch.array for batch in batches]
    calls = [[part] for part in _batches(arrays[0], *files)] if photos and len(files) == 1 else [arrays]
    counts = [len(each[0]) if each[0].ndim else 1 for each in (arrays, *calls)]
    net = net.for_batch(max(counts[1], 1))  # a shorter last batch is not worth its own kernels
    results = _joined([net(*each) for each in calls], outputs, sum(counts[1:]), counts[0])
    if labels is None:
        given = Given(depth=max((batch.white for batch in batches if batch.white), default=None))
        printed: dict[str, Any] = {"outputs": deliver(results, outputs, paths, given, json)}
    else:
        printed = {"results": _ranked(results[0], batches[0].examples, labels, options.top or _TOP, json)}
    if options.profile:
        printed["profile"] = net.profile(*calls[0])
    if json:
        print_json({"device": net.kernel.device, **printed})
    elif options.profile:
        write("" if paths else "\n")
        print_table(printed["profile"])


def load_network(
    file: Path, device: Device | None, arch: str | None, dtype: str | None, shape: Sequence[str], batch: int | None
) -> Network:
    """The model, scheduled for one batch."""
    net = _load(file, dtype, shape, device, arch)
    if batch and all(length.fixed for each in net.inputs for length in each._buffer.shape[:1]):
        raise ArgumentError(f"--batch is for a model whose batch is open, and that of {file} is fixed; leave it out")
    return net.for_batch(batch or 1)


def _load(file: Path, dtype: str | None, shape: Sequence[str], device: Device | None, arch: str | None) -> Network:
    optional("onnx", "an ONNX model", "onnx")
    from ..onnx import load

    shapes = read_shapes(shape)
    try:
        return load(file, dtype, shapes=shapes or None, device=device, arch=arch)
    except ArgumentError as error:  # which may name the Python argument
        message = re.sub(r"shapes=\{'(.*)': .*\}", r"--shape \1=N,3,224,224", str(error))
        raise ArgumentError(message.replace("shapes=", "--shape")) from None


def _classes(outputs: Sequence[Buffer]) -> int | None:
    """How many scores there are, if the result is one row of them for each example."""
    lengths = [length.const if length.fixed else 0 for length in outputs[0].shape[1:]]
    return math.prod(lengths) if len(outputs) == 1 and math.prod(lengths) == max(lengths, default=0) > 1 else None


def _batches(photos: NDArray[Any], buffer: Buffer) -> list[NDArray[Any]]:
    """Where the model's batch is fixed, repeats fill the last."""
    size = buffer.shape[0].const if buffer.shape[0].fixed else _MOST_PHOTOS
    parts = [photos[start : start + size] for start in range(0, len(photos), size)]
    return [np.resize(part, (size, *part.shape[1:])) for part in parts] if buffer.shape[0].fixed else parts


def _joined(calls: Sequence[Any], outputs: Sequence[Buffer], run: int, asked: int) -> list[NDArray[Any]]:
    """Each output of all the calls, which were given `run` examples, without the repeats past those `asked` for."""
    columns = list(zip(*(result if isinstance(result, tuple) else (result,) for result in calls)))
    if len(calls) == 1 and run == asked:
        return [parts[0] for parts in columns]
    for output, parts in zip(outputs, columns):
        if not parts[0].ndim or sum(map(len, parts)) != run:
            raise ArgumentError(f"{output.name} has no row for each photograph, so give just one batch of them")
    return [np.concatenate(parts)[:asked] for parts in columns]


def _ranked(
    scores: NDArray[Any], examples: Sequence[dict[str, Any]], labels: Sequence[str], top: int, json: bool
) -> list[dict[str, Any]]:
    """Prints the classes of each photograph or page, or of each row of an array, or else describes them for JSON."""
    described = []
    for n, row in enumerate(scores):
        source = examples[n] if len(examples) == len(scores) else {**examples[0], "row": n}
        title = ", ".join(str(value) if key == "file" else f"{key} {value}" for key, value in source.items())
        found = classes.guesses(row, labels, top, title)
        described.append({**source, "classes": found})
        if not json:
            write(classes.as_lines(title, found))
    return described
