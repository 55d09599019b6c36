"""What every command is given: a .conv file, whose schedules it finds and compiles, or an ONNX model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ArgumentError, listing
from ..lang.algorithm.pipeline import Outputs, Pipeline, pipeline_of
from ..lang.algorithm.shapes import by_name, told_sizes
from ..lang.schedule.schedule import Schedule
from ..runtime.devices import SIMULATOR, checking_device, target_of
from ..runtime.kernel import Kernel, compile
from ..runtime.target import Device
from ..tools.conv_file import ConvFile, load
from .inputs import Given, read_words


@dataclass(frozen=True)
class Job:
    path: Path
    arch: str | None
    json: bool

    @property
    def is_model(self) -> bool:
        return self.path.suffix.lower() == ".onnx"

    @functools.cached_property
    def file(self) -> ConvFile:
        if self.is_model:
            raise ArgumentError(
                f"{self.path} is an ONNX model, which only run, explore and export take; this needs a .conv file"
            )
        return load(self.path)

    @property
    def algorithm(self) -> Outputs:
        if self.file.algorithm is None:
            raise ArgumentError(f"{self.path} holds schedules, and no algorithm for them")
        return self.file.algorithm

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        return pipeline_of(self.algorithm)

    def read(self, words: Sequence[str]) -> Given:
        given = read_words(words, self.pipeline)
        given.files.append(self.path)
        return given

    def sizes(self, given: Given) -> dict[str, int]:
        """All the sizes, which the words must tell."""
        return by_name(told_sizes(self.pipeline, given.shapes, given.sizes))

    def names(self, asked: Sequence[str]) -> list[str]:
        """The names of the schedules that a command of several takes."""
        return list(asked or self.file.schedules or ["auto"])

    def schedule(self, name: str | None) -> Schedule | None:
        """The schedule of this name or text, or the file's last. None is the tuned or automatic one."""
        schedules = self.file.schedules
        if name is None:
            return next(reversed(schedules.values()), None)
        if name in schedules or name == "auto":
            return schedules.get(name)
        if "(" not in name:
            known = f"those of {self.path} are {listing(schedules)}"
            raise ArgumentError(f"unknown schedule {name!r}; {known}, and auto is the tuned or automatic one")
        return Schedule.parse(name)

    def resolved(self, name: str, device: Device | None, sizes: dict[str, int]) -> Schedule:
        """The schedule of this name, or the automatic one that it stands for."""
        return self.shown(name, device, sizes).schedule if (found := self.schedule(name)) is None else found

    def kernel(self, schedule: str | None, device: Device | None, sizes: dict[str, int] | None = None) -> Kernel:
        return compile(self.algorithm, self.schedule(schedule), device=device, arch=self.arch, sizes=sizes)

    def shown(self, schedule: str | None, device: Device | None, sizes: dict[str, int] | None = None) -> Kernel:
        """A kernel that is only looked at, and so needs no GPU."""
        return self.kernel(schedule, self.device_for(device), sizes)

    def device_for(self, device: Device | None) -> Device:
        """The device that has the code of `device`, and is here."""
        if device == "cpu":
            return device
        here = target_of(checking_device(None))
        return (here if self.arch in (None, here.arch()) else SIMULATOR).device
