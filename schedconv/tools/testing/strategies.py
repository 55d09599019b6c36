"""Draws schedules for any algorithm."""

from hypothesis import strategies as st

from ...errors import ScheduleError
from ...ir.hardware import DEFAULT_ARCH, Arch, find_arch
from ...lang.algorithm.pipeline import Outputs, Pipeline, pipeline_of
from ...lang.algorithm.shapes import check_reads
from ...lang.schedule.schedule import Schedule
from ...lower import lower, usual_call
from .matrix_author import MatrixAuthor


def schedules(func: Outputs, *, arch: str = DEFAULT_ARCH) -> st.SearchStrategy[Schedule]:
    """Schedules of `func` that `sc.compile` accepts for `arch`, over all of the directives."""
    pipeline, limits = pipeline_of(func), find_arch(arch)
    check_reads(pipeline)
    return proposals(pipeline, limits).filter(lambda schedule: accepted(pipeline, schedule, limits))


def accepted(pipeline: Pipeline, schedule: Schedule, arch: Arch) -> bool:
    try:
        lower(pipeline, schedule, arch, usual_call(pipeline))
    except ScheduleError:
        return False
    return True


@st.composite
def proposals(draw: st.DrawFn, pipeline: Pipeline, arch: Arch) -> Schedule:
    """Schedules that are mostly legal: the loops are tracked here, but only lowering knows the footprints."""
    return MatrixAuthor(lambda count: draw(st.integers(0, count - 1)), pipeline, arch).write()
