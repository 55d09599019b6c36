"""Programs that pass to a process which has their algorithm."""

import pickle

import pytest
from filters import FUSED, SLICED, S, correlation, layer, rolled, separable
from products import MANY_CHANNELS
from products import layer as half_layer

import schedconv as sc
from schedconv.codegen.cuda import print_cuda
from schedconv.codegen.pickling import children_first, pack, unpack
from schedconv.runtime.code import Code

CASES = {
    "fused": (separable(), FUSED),
    "persistent": (correlation(5, "nearest", "float16"), rolled().persist()),
    "multistage": (layer(), SLICED.pipeline("c_slice", 3)),
    "repacked": (layer(), S.tile(x=64).stage("weights", "global", order=(1, 2, 3, 0))),
    "tensor cores": (half_layer(96, 64), MANY_CHANNELS),
}


@pytest.mark.parametrize("name", CASES)
def test_programs_made_from_a_copy_of_the_algorithm_serve_the_original(name):
    kernel = sc.compile(*CASES[name], device="simulator")
    here = kernel._variants
    _, copy = pickle.loads(pickle.dumps((children_first(here.pipeline), here.pipeline)))
    back = unpack(pack(type(here)(copy, here.schedule, here.arch), copy), here.pipeline)
    assert back.pipeline is here.pipeline and print_cuda(back.usual).text == kernel.source
    sizes = {size.name: 64 for size in here.pipeline.sizes}
    assert str(sc.Kernel(Code.of(back, kernel._code.target)).report(**sizes)) == str(kernel.report(**sizes))


def test_what_is_too_deep_to_pack_comes_back_as_none():
    pipeline, deep = sc.compile(correlation(), S, device="simulator")._variants.pipeline, ()
    for _ in range(100_000):
        deep = (deep,)
    assert pack(deep, pipeline) is None and unpack(None, pipeline) is None
