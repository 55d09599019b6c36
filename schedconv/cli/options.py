"""The options that several commands share, and those of a model's run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click

from ..errors import ArgumentError
from ..runtime.devices import TARGETS

FILE = click.Path(path_type=Path, dir_okay=False)
TOP = 5

words = click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
schedule = click.option("-s", "--schedule", help="A schedule's name in FILE, its text, or auto. Default: FILE's last.")
schedules = click.option(
    "-s", "--schedule", "names", multiple=True, help="A schedule's name or text. Default: all in FILE."
)
device = click.option("--device", type=click.Choice(list(TARGETS)), help="Default: the GPU, if there is one.")
code_of = click.option("--device", type=click.Choice(["cuda", "cpu"]), help="Whose code to take. Default: cuda.")
card = click.option("--card", help='Such as H100 or "RTX 4090". Default: the GPU, or one of the architecture.')
dtype = click.option(
    "--dtype", type=click.Choice(["float16", "bfloat16", "tf32", "float32"]), help="Model: the type to run in."
)
shape = click.option("--shape", multiple=True, metavar="NAME=N,3,224,224", help="Model: fixes an input's open lengths.")
batch = click.option("--batch", type=click.IntRange(1), help="Model: the batch to choose its schedule for. Default: 1.")
_OF_A_MODEL = (
    click.option("--top", type=click.IntRange(1), help=f"Model: how many classes to print. Default: {TOP}."),
    click.option("--labels", type=click.Path(path_type=Path), help="Model: its classes' names, one a line."),
    click.option("--mean", help="Model: taken off pixels from 0 to 1. Default: ImageNet's, or 0 for grey."),
    click.option("--std", help="Model: then divides them. Default: ImageNet's, or 1 for grey."),
    dtype,
    shape,
    click.option("--profile", is_flag=True, help="Model: also print what each kernel costs."),
)


@dataclass(frozen=True)
class ModelOptions:
    """The values of the options that `of_a_model` adds."""

    top: int | None
    labels: Path | None
    mean: str | None
    std: str | None
    dtype: str | None
    shape: tuple[str, ...]
    profile: bool


def of_a_model(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OF_A_MODEL):
        function = option(function)
    return function


def refuse(purpose: str, **options: object) -> None:
    """Refuses any of these options that was given."""
    if given := [name for name, value in options.items() if value not in (None, (), False)]:
        raise ArgumentError(f"--{given[0]} is for {purpose}; leave it out")
