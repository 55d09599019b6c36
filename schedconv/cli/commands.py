"""The commands, each with its options."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .. import __version__
from ..analysis.cards import find_card
from ..codegen.export.files import name_after
from ..errors import ArgumentError, printable
from ..lang.algorithm.shapes import bound_sizes, by_name
from ..lower import CPU_PASSES, PASSES
from ..runtime import exploring
from ..runtime.target import Device
from ..tools import comparison, tuner
from . import options as option
from .job import Job
from .kernels import check_kernel, run_kernel
from .models import load_network, run_model
from .options import FILE, ModelOptions, refuse
from .outputs import check_picture, keep_inputs, save_picture
from .terminal import print_code, print_json, print_table, write

_LANGUAGES = {"cuda": "cuda", "loops": "python", "ir": "python", "sass": "nasm"}


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(__version__)
@click.pass_context
def commands(context: click.Context) -> None:
    """Reads, explores, measures, tunes, runs and exports a .conv file. Explores, runs and exports an ONNX model."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def _command(function: Callable[..., int | None]) -> click.Command:
    """Makes a command of a function that takes a Job, which FILE, --arch and --json fill."""

    @functools.wraps(function)
    def with_job(file: Path, arch: str | None, json: bool, **options: Any) -> int | None:
        if arch is None and options.get("card"):
            arch = find_card(options["card"]).arch
        return function(Job(file, arch, json), **options)

    made = commands.command()(with_job)
    made.params.insert(0, click.Argument(["file"], type=FILE))
    made.params.append(
        click.Option(["--arch"], help="Such as sm_86, or avx2 with --device cpu. Default: the device's, or sm_90.")
    )
    made.params.append(click.Option(["--json"], is_flag=True, help="Print the result, or the error, as JSON."))
    return made


@_command
@option.schedule
@click.option("--as", "form", type=click.Choice(list(_LANGUAGES)), help="Default: cuda.")
@click.option(
    "--after", type=click.Choice(list(dict.fromkeys(PASSES + CPU_PASSES))), help="Show the IR as this pass leaves it."
)
@click.option("--diff", "other", metavar="SCHEDULE", help="Show what changes in the CUDA with this schedule instead.")
@option.code_of
def show(
    job: Job, schedule: str | None, form: str | None, after: str | None, other: str | None, device: Device | None
) -> None:
    """Prints a kernel's CUDA or C, loops, IR or SASS."""
    if (after and (other or form not in (None, "ir"))) or (other and form not in (None, "cuda")):
        raise ArgumentError("--after is for the IR, and --diff for the CUDA; leave out one option")
    kernel, form = job.shown(schedule, device), "ir" if after else form or "cuda"
    if other:
        code = kernel.diff(job.shown(other, device))
    else:
        code = kernel.ir_after(after) if after else getattr(kernel, form.replace("cuda", "source"))
    if job.json:
        print_json({"schedule": kernel.schedule, "arch": kernel.arch, "text": code})
    else:
        print_code(code, "diff" if other else _LANGUAGES[form])


@_command
@option.words
@option.schedule
@option.card
@click.option("--picture", type=FILE, help="Also draw a block's tile, as .png, .svg or .pdf.")
@click.option("--block", default=0, help="The block to draw; -1 is the last.")
@option.code_of
def report(
    job: Job,
    words: tuple[str, ...],
    schedule: str | None,
    card: str | None,
    picture: Path | None,
    block: int,
    device: Device | None,
) -> None:
    """Says what a kernel does at some sizes: H=8192 W=8192."""
    check_picture(picture, (given := job.read(words)).files)
    kernel = job.shown(schedule, device, sizes := job.sizes(given))
    found = kernel.report(card=card, sizes=sizes)
    if picture:
        save_picture(kernel.draw(block=block, sizes=sizes), picture)
    (print_json if job.json else print_table)(found)


@_command
@option.words
@option.schedule
@click.option("-o", "--output", "paths", type=FILE, multiple=True, help="An image, .npy, .csv or .txt. Default: print.")
@option.device
@option.of_a_model
def run(
    job: Job,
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
    if job.is_model:
        refuse("a .conv file, and a model's is automatic", schedule=schedule)
        run_model(job, words, paths, ModelOptions(**options), device)
    else:
        refuse("an .onnx file", **options)
        run_kernel(job, words, schedule, paths, device)


@_command
@option.words
@click.option(
    "-n", "--examples", type=click.IntRange(1), default=50, show_default=True, help="Random schedules to try."
)
@click.option("--seed", default=0, show_default=True)
@option.device
def check(job: Job, words: tuple[str, ...], examples: int, seed: int, device: Device | None) -> int:
    """Checks FILE's schedules, then random ones, against the reference. Sizes that are not given are random too."""
    return 0 if check_kernel(job, words, examples, seed, device) else 1


@_command
@option.words
@option.schedules
@click.option("--roofline", type=FILE, help="Also draw them under the card's ceilings, as .png, .svg or .pdf.")
@click.option("--check/--no-check", default=True, help="Whether to check each against the reference.")
@option.card
@option.device
def compare(job: Job, words: tuple[str, ...], names: tuple[str, ...], roofline: Path | None, **options: Any) -> int:
    """Checks schedules and, on a GPU or with --device cpu, times them, at some sizes or those of some inputs."""
    given = job.read(words)
    check_picture(roofline, given.files)
    sizes = job.sizes(given)
    schedules = {name: job.resolved(name, options["device"], sizes) for name in job.names(names)}
    found = comparison.compare(job.algorithm, schedules, arch=job.arch, sizes=sizes, **options)
    if roofline:
        save_picture(found.roofline(), roofline)
    (print_json if job.json else print_table)(found)
    return 1 if any(row.problem for row in found.rows) else 0


@_command
@option.words
@option.schedules
@click.option("-o", "--output", "path", type=FILE, help="Default: FILE's name with .html, in this folder.")
@click.option("--tensor", help="The one to draw. Default: the largest that a kernel reads.")
@click.option("--steps/--whole", default=None, help="Whether to show each directive. Default: unless it is long.")
@option.card
@option.code_of
@option.dtype
@option.shape
@option.batch
def explore(
    job: Job,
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
    if job.is_model:
        _refuse_for_a_model(words, names)
        keep_inputs([path], [job.path])
        load_network(job, device, dtype, shape, batch).explore(path, **options)
    else:
        refuse("an .onnx file", dtype=dtype, shape=shape, batch=batch)
        keep_inputs([path], (given := job.read(words)).files)
        sizes = by_name(bound_sizes(job.pipeline, given.shapes)) | given.sizes
        *others, last = job.names(names)
        beside = {name: job.resolved(name, device, sizes) for name in others} or None
        exploring.explore(
            job.shown(last, device, sizes), path, last, beside, sizes=sizes, named=given.inputs(), **options
        )
    if job.json:
        print_json({"page": path})
    else:
        write(f"{printable(str(path))}\n")


def _refuse_for_a_model(words: tuple[str, ...], schedule: object) -> None:
    if words or schedule:
        what = words[0] if words else "--schedule"
        raise ArgumentError(f"a model has its own weights and an automatic schedule; leave out {what}")


@_command
@option.words
@click.option("--seconds", default=60.0, show_default=True, help="How long it may take.")
@click.option("--workers", type=int, help="Processes that compile. Default: one for each core, up to 16.")
@option.device
def tune(job: Job, words: tuple[str, ...], **options: Any) -> int:
    """Searches for the fastest schedule at some sizes, and stores it. FILE's schedules compete too."""
    sizes = job.sizes(job.read(words))
    found = tuner.tune(job.algorithm, sizes=sizes, schedules=job.file.schedules, arch=job.arch, **options)
    if job.json:
        print_json({name: value for name, value in vars(found).items() if name != "kernel"})
    else:
        print_table(found)
    return 1 if found.counts["wrong"] else 0


@_command
@option.words
@option.schedule
@click.option(
    "-o", "--output", "folder", type=click.Path(path_type=Path), default=".", help="A folder. Default: this one."
)
@click.option("--name", help="Of the files and the function. Default: the output's, or a model's file's.")
@option.code_of
@option.dtype
@option.shape
@option.batch
def export(
    job: Job,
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
    if job.is_model:
        _refuse_for_a_model(words, schedule is not None)
        network = load_network(job, device, **options)
        paths = network.export(folder, name_after(job.path.stem) if name is None else name)
    else:
        refuse("an .onnx file", **options)
        if (given := job.read(words)).sizes or given.runs != (1,):
            raise ArgumentError(
                "an exported kernel takes its sizes at the call, and only an input of its declared axes can be built in"
            )
        paths = job.shown(schedule, device).bind(**given.inputs()).export(folder, name)
    if job.json:
        print_json(dict(zip(("source", "header", "weights"), paths)))
    else:
        write("".join(f"{path}\n" for path in paths))
