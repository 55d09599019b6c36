"""ONNX's own node cases, for every operator that we have."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import schedconv as sc
from schedconv.frontends.onnx.operators import OPERATORS
from schedconv.onnx import load

# The inputs that must be constants. The cases give them as inputs of the model.
OPTIONS = {
    **dict.fromkeys((name for name in OPERATORS if name.startswith("Reduce")), 1),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Expand", "Tile", "Pad"), 1),
    **dict.fromkeys(("Resize", "Upsample", "Dropout"), 1),
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
}
REFUSALS = "which the language lacks", "is no tensor", "training mode"
DISPUTED = (
    # ONNX Runtime and PyTorch round the length down first.
    "test_resize_downsample_scales_linear_align_corners",
    "test_resize_downsample_scales_cubic_align_corners",
    # They do not count the taps that overhang the padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Old exporters declare an open length as 0.
    "test_reshape_allowzero_reordered",
    "test_split_zero_size_splits_opset13",
    "test_split_zero_size_splits_opset18",
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = collect_testcases(None)
    return [case for case in found if len(case.model.graph.node) == 1 and case.name not in DISPUTED]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def run(case, constant):
    """With `constant`, all its inputs are constants of the model."""
    model, ((inputs, _), *_) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets
    if any(not each.type.HasField("tensor_type") for each in model.graph.input):
        return load(model)
    model.opset_import[0].version = max(model.opset_import[0].version, 9)
    first = 0 if constant else OPTIONS.get(model.graph.node[0].op_type, len(inputs))
    for declared, value in zip(model.graph.input[first:], inputs[first:]):
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(value), declared.name))
    results = load(model, device="simulator")(*map(as_array, inputs[:first]))
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_passes_its_cases(cases, operator):
    passed = 0
    for n, case in enumerate(case for case in cases if case.model.graph.node[0].op_type == operator):
        for constant in (False, True)[: 1 + (n < 2)]:
            try:
                results = run(case, constant)
            except sc.Error as error:
                assert any(words in str(error) for words in REFUSALS), f"{case.name}: {error}"
                continue
            for found, want in zip(results, map(as_array, case.data_sets[0][1]), strict=True):
                assert (found.shape, found.dtype) == (want.shape, want.dtype), case.name
                rtol = max(case.rtol, 2**-7 if want.itemsize == 2 and want.dtype.kind not in "iu" else 0)
                np.testing.assert_allclose(found.astype(float), want.astype(float), rtol, 1e-5, err_msg=case.name)
            passed += 1
    assert passed
