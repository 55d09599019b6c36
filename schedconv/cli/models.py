"""Loads an ONNX model for a command, and runs it for `schedconv run`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, optional
from ..ir.expr import Buffer
from ..lang.algorithm.pipeline import pipeline_of
from ..runtime.target import Device
from . import classes
from .inputs import Given, is_array
from .job import Job
from .model_inputs import files_of, read_array, read_photos, read_shapes, shape_advice
from .options import TOP, ModelOptions, refuse
from .outputs import check_targets, deliver
from .terminal import print_json, print_table, write

if TYPE_CHECKING:
    from ..onnx import Network

_MOST_PHOTOS = 64  # in one call, which bounds the GPU's memory


def run_model(
    job: Job, words: Sequence[str], paths: Sequence[Path], options: ModelOptions, device: Device | None
) -> None:
    file, json = job.path, job.json
    net = _load(job, options.dtype, options.shape, device)
    files, outputs = files_of(words, [each._buffer for each in net.inputs]), pipeline_of(net.outputs).outputs
    sources = [path for each in files.values() for path in each]
    check_targets(paths, outputs, [file, *sources])
    if not (photos := not all(map(is_array, sources))):
        refuse("photographs, and a .npy file goes in as it is", mean=options.mean, std=options.std)
    labels, ranking = None, {"top": options.top, "labels": options.labels}
    if paths:
        refuse("the classes that are printed, and --output takes the scores instead", **ranking)
    elif len(files) == 1 and (count := _classes(outputs)):
        labels = classes.labels_for(count, options.labels, net.metadata.get("labels"))
        if photos and not all(length.fixed for length in next(iter(files)).shape[1:]):
            raise ArgumentError(f"{file} does not say what size of image it was trained on; {shape_advice(*files)}")
    else:
        refuse(f"a classifier, with one input and one row of scores, which {file} is not", **ranking)
        if photos and not json:
            raise ArgumentError(f"{file} is no classifier; say where the result goes, as in --output result.npy")

    batches = [
        read_array(each[0], buffer) if is_array(each[0]) else read_photos(each, buffer, options.mean, options.std)
        for buffer, each in files.items()
    ]
    arrays = [batch.array for batch in batches]
    calls = [[part] for part in _batches(arrays[0], *files)] if photos and len(files) == 1 else [arrays]
    asked, *counts = [len(each[0]) if each[0].ndim else 1 for each in (arrays, *calls)]
    net = net.for_batch(max(counts[0], 1))  # a shorter last batch is not worth its own kernels
    results = _joined([net(*each) for each in calls], outputs, sum(counts), asked)
    if labels is None:
        given = Given(depth=max((batch.white for batch in batches if batch.white), default=None))
        printed: dict[str, Any] = {"outputs": deliver(results, outputs, paths, given, json)}
    else:
        printed = {"results": _ranked(results[0], batches[0].examples, labels, options.top or TOP, json)}
    if options.profile:
        printed["profile"] = net.profile(*calls[0])
    if json:
        print_json({"device": net.kernel.device, **printed})
    elif options.profile:
        write("" if paths else "\n")
        print_table(printed["profile"])


def load_network(
    job: Job, device: Device | None, dtype: str | None, shape: Sequence[str], batch: int | None
) -> Network:
    """The model, scheduled for one batch. It is only looked at, and so needs no GPU."""
    net = _load(job, dtype, shape, job.device_for(device))
    if all(length.fixed for each in net.inputs for length in each._buffer.shape[:1]):
        refuse(f"a model whose batch is open, and that of {job.path} is fixed", batch=batch)
    return net.for_batch(batch or 1)


def _load(job: Job, dtype: str | None, shape: Sequence[str], device: Device | None) -> Network:
    optional("onnx", "an ONNX model", "onnx")
    from ..onnx import load

    shapes = read_shapes(shape)
    try:
        return load(job.path, dtype, shapes=shapes or None, device=device, arch=job.arch)
    except ArgumentError as error:  # which may name the Python argument
        message = re.sub(r"shapes=\{'(.*)': .*\}", r"--shape \1=N,3,224,224", str(error))
        raise ArgumentError(message.replace("shapes=", "--shape")) from None


def _classes(outputs: Sequence[Buffer]) -> int | None:
    """How many scores there are, if the result is one row of them for each example."""
    lengths = [length.const if length.fixed else 0 for length in outputs[0].shape[1:]]
    return math.prod(lengths) if len(outputs) == 1 and math.prod(lengths) == max(lengths, default=0) > 1 else None


def _batches(photos: NDArray[Any], buffer: Buffer) -> list[NDArray[Any]]:
    """The photographs of each call. Where the model's batch is fixed, repeats fill the last."""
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
