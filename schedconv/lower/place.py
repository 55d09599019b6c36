"""Decides the memory that the kernels read each input from."""

from dataclasses import replace

from ..ir.expr import Buffer, Space
from ..ir.hardware import CONSTANT_BYTES, PARAMETER_BYTES, round_up
from ..ir.program import OnHost
from ..ir.text import show_shape
from .plan import Plan
from .variant import Variant

_OTHER_PARAMETER_BYTES = 1024  # kept for pointers, sizes and tensor maps


def place_inputs(plan: Plan, variant: Variant) -> dict[Buffer, Buffer]:
    if plan.arch.simd_bytes:  # a CPU has one memory
        return {buffer: buffer for buffer in plan.pipeline.inputs}
    _check_room(plan)
    placed = {}
    for buffer in plan.pipeline.inputs:
        asked = plan.places[buffer].space if buffer in plan.places else None
        space: Space = "constant" if asked else "global"
        # Passing by value needs the values on the host, and a call never waits to fetch them.
        if (asked == "parameter" or not (asked or buffer.shape)) and variant.ask([OnHost(buffer.name)]):
            space = "parameter"
        placed[buffer] = replace(buffer, space=space)
    return placed


def _check_room(plan: Plan) -> None:
    """A parameter counts as constant memory too, which is where a device array goes."""
    room = {"constant": CONSTANT_BYTES, "parameter": PARAMETER_BYTES - _OTHER_PARAMETER_BYTES}
    used = dict.fromkeys(room, 0)
    for buffer, directive in plan.places.items():
        way_out = f'leave it in global memory, or stage({buffer.name!r}, "shared")'
        if not all(extent.fixed and extent.const for extent in buffer.shape):
            raise directive.error(
                f"{buffer.name} has {show_shape(buffer.shape)} elements, and only an array of a fixed size, not empty, "
                f"can be placed; declare its shape in numbers, or {way_out}"
            )
        for space in dict.fromkeys((directive.space, "constant")):
            if used[space] + buffer.nbytes > room[space]:
                raise directive.error(
                    f"{buffer.name} takes {show_shape(buffer.shape)} x {buffer.dtype.itemsize} = {buffer.nbytes} "
                    f"bytes; {space} memory has room for {room[space] - used[space]}; {way_out}"
                )
            used[space] += round_up(buffer.nbytes, 8)
