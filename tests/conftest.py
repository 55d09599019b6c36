import gc
import os
from dataclasses import replace
from unittest import mock

import matrices
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from schedconv import lower
from schedconv.ir.verify import MalformedIR, verify
from schedconv.runtime import devices
from schedconv.runtime.cpu.compiler import why_no_compiler
from schedconv.runtime.cuda.device import why_no_gpu
from schedconv.runtime.simulator.host import find_compiler

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of the modules imported so far, and no setting turns that off. Left on, a seed's
# examples change with the tests that a worker ran before. Importing everything first would leave them changing with
# unrelated edits, and with whether there is a GPU. Unlike an assignment, this patch fails if the function is renamed.
mock.patch.object(providers, "_get_local_constants", lambda: providers._local_constants).start()
# A full collection walks all of PyTorch, and the compiler's many small objects would start one every few seconds.
gc.set_threshold(50_000, 20, 20)
# No test sees the user's tuned schedules, even on import. One that stores some takes the `records` fixture.
os.environ["SCHEDCONV_RECORDS"] = os.path.join(os.devnull, "records")
# With no GPU, a test that names no device gets the simulator, which checks every access. Others take `usual_devices`.
USUAL_DEVICES = list(devices.PREFERRED)
devices.PREFERRED.remove("cpu")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in tests/codegen/golden")
    parser.addoption("--exhaustive", action="store_true", help="run every case of the tests marked `matrix`")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that a case that is asked for runs
def pytest_collection_modifyitems(config, items):
    """Tests of what is only CUDA's take every device but the CPU, and a `matrix` is thinned out."""
    items[:] = [item for item in items if not (item.get_closest_marker("cpu") and item.get_closest_marker("of_cuda"))]
    if spare := set() if config.option.exhaustive else set(matrices.spare(items)):
        config.hook.pytest_deselected(items=list(spare))
        items[:] = [item for item in items if item not in spare]


def pytest_collection_finish():
    gc.freeze()  # what was imported, which each search for a Parameter's modules would walk too


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)
    if item.get_closest_marker("host") and not find_compiler():
        pytest.skip("no C++ compiler")
    if item.get_closest_marker("cpu") and (reason := why_no_compiler()):
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    os.environ["SCHEDCONV_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def verified_passes():
    """Whatever a test lowers is verified after each pass."""
    lower_kernel = lower._lower_kernel

    def verified(builder, watch):
        def after(name, kernel, body):
            try:
                verify(body, finished=name == lower.PASSES[-1])
            except MalformedIR as error:
                error.add_note(f"after {name}")
                raise
            if watch:
                watch(name, kernel, body)

        return lower_kernel(builder, after)

    with mock.patch.object(lower, "_lower_kernel", verified):
        yield


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHEDCONV_RECORDS", str(tmp_path / "records"))
    return tmp_path / "records"


@pytest.fixture
def usual_devices(monkeypatch):
    """As on a machine with no GPU."""
    monkeypatch.setattr(devices, "PREFERRED", USUAL_DEVICES)
    monkeypatch.setitem(devices.TARGETS, "cuda", replace(devices.TARGETS["cuda"], why_missing=lambda: "it is hidden"))


@pytest.fixture(
    params=[
        "simulator",
        pytest.param("cpu", marks=pytest.mark.cpu),
        pytest.param("host", marks=pytest.mark.host),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return request.param
