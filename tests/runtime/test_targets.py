"""A target brings its own lowering and printer."""

from dataclasses import replace

import pytest
from filters import TILED, correlation

import schedconv as sc
from schedconv.codegen.variants import Variants
from schedconv.runtime.devices import SIMULATOR, TARGETS


class Marked(Variants):
    def lower(self, call, watch=None):
        return replace(super().lower(call, watch), outline="its own loops")

    def print(self, program):
        return replace(super().print(program), text="its own text")


@pytest.mark.parametrize("schedule", [None, TILED], ids=["automatic", "given"])
def test_a_kernel_is_lowered_and_printed_as_its_target_says(monkeypatch, schedule):
    monkeypatch.setitem(TARGETS, "host", replace(SIMULATOR, device="host", variants=Marked))
    kernel = sc.compile(correlation(), schedule, device="host")
    assert (kernel.loops, kernel.source, kernel.diff(sc.Schedule())) == ("its own loops", "its own text", "")
