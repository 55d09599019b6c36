"""What each command takes and does."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from .. import __version__
from ..analysis.cards import find_card
from ..codegen.export.files import name_after
from ..errors import ArgumentError, ScheduleError, listing, optional, printable
from ..lang.algorithm.pipeline import Outputs, pipeline_of
from ..lang.algorithm.shapes import bound_sizes, by_name, given_sizes, told_sizes
from ..lang.schedule.schedule import Schedule
from ..lower import CPU_PASSES, PASSES
from ..progress import progress
from ..runtime import exploring
from ..runtime.devices import SIMULATOR, TARGETS, checking_device, target_of
from ..runtime.kernel import Kernel, compile
from ..runtime.target import Device
from ..tools import comparison, tuner
from ..tools.checking import usual_inputs
from ..tools.conv_file import ConvFile, load
from .inputs import Given, read_words
from .models import (
    ModelOptions,
    batch_option,
    dtype_option,
    is_model,
    load_network,
    model_options,
    run_model,
    shape_option,
)
from .outputs import check_picture, check_targets, deliver, keep_inputs, save_picture
from .terminal import print_code, print_json, print_table, write

_FILE = click.Path(path_type=Path, dir_okay=False)
_LANGUAGES = {"cuda": "cuda", "loops": "python", "ir": "python", "sass": "nasm"}
_schedule = click.option("-s", "--schedule", help="A schedule's name in FILE, its text, or auto. Default: FILE's last.")
_words = click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
_device = click.option("--device", type=click.Choice(list(TARGETS)), help="Default: the GPU, if there is one.")
_for = click.option("--device", type=click.Choice(["cuda", "cpu"]), help="Whose code to take. Default: cuda.")
_card = click.option("--card", help='Such as H100 or "RTX 4090". Default: the GPU, or one of the architecture.')


@dataclass(frozen=True)
class _Job:
    """What every command is given."""

    path: Path
    arch: str | None
    json: bool

    @functools.cached_property
    def file(self) -> ConvFile:
        if is_model(self.path):
            raise ArgumentError(
                f"{self.path} is an ONNX model, which only run, explore and export take; this needs a .conv file"
            )
        return load(self.path)

    @property
    def algorithm(self) -> Outputs:
        if self.file.algorithm is None:
            raise ArgumentError(f"{self.path} holds schedules, and no algorithm for them")
        return self.file.algorithm

    def schedule(self, name: str | None) -> Schedule | None:
        schedules = self.file.schedules
        if name is None or name in schedules:
            return schedules.get(name or next(reversed(schedules), ""))
        if name == "auto":
            return None
        if "(" not in name:
            known = f"those of {self.path} are {listing(schedules)}"
            raise ArgumentError(f"unknown schedule {name!r}; {known}, and auto is the tuned or automatic one")
        return Schedule.parse(name)

    def kernel(self, schedule: str | None, device: Device | None = None, sizes: dict[str, int] | None = None) -> Kernel:
        return compile(self.algorithm, self.schedule(schedule), device=device, arch=self.arch, sizes=sizes)

    def unrun(self, schedule: str | None, sizes: dict[str, int] | None = None, device: Device | None = None) -> Kernel:
        """One that will not be called, and so needs no GPU."""
        return self.kernel(schedule, self.device_for(device), sizes)

    def resolved(self, name: str, sizes: dict[str, int], device: Device | None) -> Schedule:
        """The schedule of this name, or the automatic one that it stands for."""
        return self.unrun(name, sizes, device).schedule if (found := self.schedule(name)) is None else found

    def device_for(self, device: Device | None) -> Device:
        """The one that has the code of `device`, and is here."""
        if device == "cpu":
            return device
        here = target_of(checking_device(None))
        return (here if self.arch in (None, here.arch()) else SIMULATOR).device

    def sizes(self, given: Given) -> dict[str, int]:
        shapes = {name: array.shape for name, array in given.inputs().items()}
        return by_name(told_sizes(pipeline_of(self.algorithm), shapes, given.sizes))

    def read(self, words: tuple[str, ...]) -> Given:
        given = read_words(words, pipeline_of(self.algorithm))
        given.files.append(self.path)
        return given


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(__version__)
@click.pass_context
def commands(context: click.Context) -> None:
    """Reads, explores, measures, tunes, runs and exports a .conv file. Explores, runs and exports an ONNX model."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def _command(function: Callable[..., int | None]) -> click.Command:
    @functools.wraps(function)
    def with_job(file: Path, arch: str | None, json: bool, **options: Any) -> int | None:
        if arch is None and options.get("card"):
            arch = find_card(options["card"]).arch
        return function(_Job(file, arch, json), **options)

    made = commands.command()(with_job)
    made.params.insert(0, click.Argument(["file"], type=_FILE))
    made.params.append(
        click.Option(["--arch"], help="Such as sm_86, or avx2 with --device cpu. Default: the device's, or sm_90.")
    )
    made.params.append(click.Option(["--json"], is_flag=True, help="Print the result, or the error, as JSON."))
    return made


@_command
@_schedule
@click.option("--as", "form", type=click.Choice(list(_LANGUAGES)), help="Default: cuda.")
@click.option(
    "--after", type=click.Choice(list(dict.fromkeys(PASSES + CPU_PASSES))), help="Show the IR as this pass leaves it."
)
@click.option("--diff", "other", metavar="SCHEDULE", help="Show what changes in the CUDA with this schedule instead.")
@_for
def show(
    job: _Job, schedule: str | None, form: str | None, after: str | None, other: str | None, device: Device | None
) -> None:
    """Prints a kernel's CUDA or C, loops, IR or SASS."""
    if (after and (other or form not in (None, "ir"))) or (other and form not in (None, "cuda")):
        raise ArgumentError("--after is for the IR, and --diff for the CUDA; leave out one option")
    kernel, form = job.unrun(schedule, None, device), "ir" if after else form or "cuda"
    if other:
        code = kernel.diff(job.unrun(other, None, device))
    else:
        code = kernel.ir_after(after) if after else getattr(kernel, form.replace("cuda", "source"))
    if job.json:
        print_json({"schedule": kernel.schedule, "arch": kernel.arch, "text": code})
    else:
        print_code(code, "diff" if other else _LANGUAGES[form])


@_command
@_words
@_schedule
@_card
@click.option("--picture", type=_FILE, help="Also draw a block's tile, as .png, .svg or .pdf.")
@click.option("--block", default=0, help="The block to draw; -1 is the last.")
@_for
def report(
    job: _Job,
    words: tuple[str, ...],
    schedule: str | None,
    card: str | None,
    picture: Path | None,
    block: int,
    device: Device | None,
) -> None:
    """Says what a kernel does at some sizes: H=8192 W=8192."""
    check_picture(picture, (given := job.read(words)).files)
    kernel = job.unrun(schedule, sizes := job.sizes(given), device)
    found = kernel.report(card=card, sizes=sizes)
    if picture:
        save_picture(kernel.draw(block=block, sizes=sizes), picture)
    (print_json if job.json else print_table)(found)


@_command
@_words
@_schedule
@click.option(
    "-o", "--output", "paths", type=_FILE, multiple=True, help="An image, .npy, .csv or .txt. Default: print."
)
@_device
@model_options
def run(
    job: _Job,
    words: tuple[str, ...],
    schedule: str | None,
    paths: tuple[Path, ...],
    device: Device | None,
    **options: Any,
) -> None:
    """Runs a kernel, or an ONNX model.

    \b
      schedconv run blur.conv image=photo.jpg weights="1 2 1; 2 4 2; 1 2 1" -o blurred.png
      schedconv run model.onnx photo.jpg

    A kernel's value is an image, a .npy file, a text file of numbers, or the numbers themselves. An input of two axes
    takes an image one colour and one page at a time. A model takes photographs or .npy files, and prints the likeliest
    classes if it is a classifier.
    """
    if not is_model(job.path):
        ModelOptions(**options).refuse("an .onnx file")
        _run_kernel(job, words, schedule, paths, device)
    elif schedule is not None:
        raise ArgumentError("--schedule is for a .conv file, and a model's is automatic; leave it out")
    else:
        run_model(job.path, words, paths, ModelOptions(**options), device, job.arch, job.json)


def _run_kernel(
    job: _Job, words: tuple[str, ...], schedule: str | None, paths: tuple[Path, ...], device: Device | None
) -> None:
    pipeline, given = pipeline_of(job.algorithm), job.read(words)
    check_targets(paths, pipeline.outputs, given.files)
    if given.photos and not paths and not job.json:
        raise ArgumentError("say where the result goes, as in --output result.png")
    # Where an input is missing, the call says so better than the sizes could.
    complete = len(given.arrays) == len(pipeline.given)
    kernel, calls = job.kernel(schedule, device, job.sizes(given) if complete else None), []
    for each in np.ndindex(runs := given.runs):
        result = kernel(**given.inputs(each), sizes=given.sizes)
        calls.append(result if pipeline.several else (result,))
    results = [_assembled(parts, runs) for parts in zip(*calls)]
    described = deliver(results, pipeline.outputs, paths, given, job.json)
    if job.json:
        print_json({"device": kernel.device, "outputs": described})


def _assembled(parts: tuple[NDArray[Any], ...], runs: tuple[int, ...]) -> NDArray[Any]:
    """One output of all the runs, with their pages first and any bands last."""
    if runs == (1,):
        return parts[0]
    whole = np.moveaxis(np.stack(parts).reshape(runs + parts[0].shape), len(runs) - 1, -1)
    return whole if runs[-1] > 1 else whole[..., 0]


@_command
@_words
@click.option(
    "-n", "--examples", type=click.IntRange(1), default=50, show_default=True, help="Random schedules to try."
)
@click.option("--seed", default=0, show_default=True)
@_device
def check(job: _Job, words: tuple[str, ...], examples: int, seed: int, device: Device | None) -> int:
    """Checks FILE's schedules, then random ones, against the reference. Sizes that are not given are random too."""
    optional("hypothesis", "schedconv check", "check")
    from .. import testing

    if (given := job.read(words)).arrays:
        raise ArgumentError(f"check makes its own inputs, and takes only sizes; leave out {listing(given.arrays)}")
    cases = usual_inputs(pipeline := pipeline_of(job.algorithm), given_sizes(pipeline, given.sizes))
    options: dict[str, Any] = {"device": device, "arch": job.arch}
    tried: list[Schedule] = []
    failures = []
    with progress("checking", total := len(job.file.schedules) + examples) as draw:

        def step(schedule: Schedule) -> None:
            tried.append(schedule)
            draw(len(tried), f"{len(tried)}/{total}")

        for name, schedule in job.file.schedules.items():
            try:
                for case in cases:
                    testing.check(job.algorithm, schedule, case, **options)
            except (AssertionError, ScheduleError) as error:
                failures.append(f"{name}: {error}")
            step(schedule)
        try:
            options |= {"examples": examples, "seed": seed, "sizes": given.sizes, "progress": step}
            testing.check_schedules(job.algorithm, **options)
        except AssertionError as error:
            failures.append(str(error))
    if job.json:
        print_json({"right": not failures, "cases": len(tried), "schedules": len(set(tried)), "failures": failures})
    else:
        verdict = f"All right: {len(set(tried))} schedules, in {len(tried)} cases, give the reference."
        write(printable("\n".join(failures or [verdict])) + "\n")
    return 1 if failures else 0


@_command
@_words
@click.option("-s", "--schedule", "names", multiple=True, help="A schedule's name or text. Default: all in FILE.")
@click.option("--roofline", type=_FILE, help="Also draw them under the card's ceilings, as .png, .svg or .pdf.")
@click.option("--check/--no-check", default=True, help="Whether to check each against the reference.")
@_card
@_device
def compare(job: _Job, words: tuple[str, ...], names: tuple[str, ...], roofline: Path | None, **options: Any) -> int:
    """Checks schedules and, on a GPU or with --device cpu, times them, at some sizes or those of some inputs."""
    given = job.read(words)
    check_picture(roofline, given.files)
    sizes = job.sizes(given)
    schedules = {name: job.resolved(name, sizes, options["device"]) for name in names or job.file.schedules or ["auto"]}
    found = comparison.compare(job.algorithm, schedules, arch=job.arch, sizes=sizes, **options)
    if roofline:
        save_picture(found.roofline(), roofline)
    (print_json if job.json else print_table)(found)
    return 1 if any(row.problem for row in found.rows) else 0


@_command
@_words
@click.option("-s", "--schedule", "names", multiple=True, help="A schedule's name or text. Default: all in FILE.")
@click.option("-o", "--output", "path", type=_FILE, help="Default: FILE's name with .html, in this folder.")
@click.option("--tensor", help="The one to draw. Default: the largest that a kernel reads.")
@click.option("--steps/--whole", default=None, help="Whether to show each directive. Default: unless it is long.")
@_card
@_for
@dtype_option
@shape_option
@batch_option
def explore(
    job: _Job,
    words: tuple[str, ...],
    names: tuple[str, ...],
    path: Path | None,
    device: Device | None,
    dtype: str | None,
    shape: tuple[str, ...],
    batch: int | None,
    **options: Any,
) -> None:
    """Writes a web page that steps through schedules, or shows an ONNX model's kernels.

    It takes sizes, or inputs that tell them. A photograph is shown under the blocks.
    """
    path = path or Path(job.path.name).with_suffix(".html")
    if path.suffix.lower() not in (".html", ".htm"):
        raise ArgumentError(f"a page's file ends with .html, and {path} does not")
    if is_model(job.path):
        _refuse_for_a_model(words, names)
        keep_inputs([path], [job.path])
        load_network(job.path, job.device_for(device), job.arch, dtype, shape, batch).explore(path, **options)
    else:
        _refuse_for_a_file(dtype=dtype, shape=shape, batch=batch)
        keep_inputs([path], (given := job.read(words)).files)
        shapes = {name: array.shape for name, array in given.inputs().items()}
        sizes = by_name(bound_sizes(pipeline_of(job.algorithm), shapes)) | given.sizes
        *others, last = names or job.file.schedules or ["auto"]
        beside = {name: job.resolved(name, sizes, device) for name in others} or None
        exploring.explore(
            job.unrun(last, sizes, device), path, last, beside, sizes=sizes, named=given.inputs(), **options
        )
    if job.json:
        print_json({"page": path})
    else:
        write(f"{printable(str(path))}\n")


def _refuse_for_a_model(words: tuple[str, ...], schedule: object) -> None:
    if words or schedule:
        what = words[0] if words else "--schedule"
        raise ArgumentError(f"a model has its own weights and an automatic schedule; leave out {what}")


def _refuse_for_a_file(**options: object) -> None:
    if extra := [option for option, value in options.items() if value]:
        raise ArgumentError(f"--{extra[0]} is for an .onnx file; leave it out")


@_command
@_words
@click.option("--seconds", default=60.0, show_default=True, help="How long it may take.")
@click.option("--workers", type=int, help="Processes that compile. Default: one for each core, up to 16.")
@_device
def tune(job: _Job, words: tuple[str, ...], **options: Any) -> int:
    """Searches for the fastest schedule at some sizes, and stores it. FILE's schedules compete too."""
    sizes = job.sizes(job.read(words))
    found = tuner.tune(job.algorithm, sizes=sizes, schedules=job.file.schedules, arch=job.arch, **options)
    if job.json:
        print_json({name: value for name, value in vars(found).items() if name != "kernel"})
    else:
        print_table(found)
    return 1 if found.counts["wrong"] else 0


@_command
@_words
@_schedule
@click.option(
    "-o", "--output", "folder", type=click.Path(path_type=Path), default=".", help="A folder. Default: this one."
)
@click.option("--name", help="Of the files and the function. Default: the output's, or a model's file's.")
@_for
@dtype_option
@shape_option
@batch_option
def export(
    job: _Job,
    words: tuple[str, ...],
    schedule: str | None,
    folder: Path,
    name: str | None,
    device: Device | None,
    **options: Any,
) -> None:
    """Writes a .cu or .c file, and a C header.

    A kernel's inputs that are given are built in. An ONNX model's weights go into a third file.
    """
    if is_model(job.path):
        _refuse_for_a_model(words, schedule is not None)
        network = load_network(job.path, job.device_for(device), job.arch, **options)
        paths = network.export(folder, name_after(job.path.stem) if name is None else name)
    else:
        _refuse_for_a_file(**options)
        if (given := job.read(words)).sizes or given.runs != (1,):
            raise ArgumentError(
                "an exported kernel takes its sizes at the call, and only an input of its declared axes can be built in"
            )
        paths = job.unrun(schedule, None, device).bind(**given.inputs()).export(folder, name)
    if job.json:
        print_json(dict(zip(("source", "header", "weights"), paths)))
    else:
        write("".join(f"{path}\n" for path in paths))
