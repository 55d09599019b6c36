"""What newcomers write out of habit gets an error with the right spelling."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import schedconv as sc
from schedconv.lang.algorithm.slips import DIRECTIVES

H, W = sc.sizes("H W")
image, taps = sc.Input("image", (H, W), "uint8"), np.ones((3, 3), "float32")
y, x, ky = sc.axes(y=H, x=W, ky=3)
k, N = sc.axes(k=3), sc.sizes("N")  # both lack their comma
blur = sc.Func("blur")
blur[y, x] = image[y, x]

SLIPS = {
    "image(y, x + 1)": "image[y, x + 1]",
    "sc.border(blur, 'wrap')(y, x)": "blur[y, x]",
    "np.exp(image[y, x])": "sc.exp(value)",
    "np.maximum(0, image[y, x])": "sc.maximum(a, b)",
    "np.where(x > 0, image[y, x], 0)": "sc.select(condition, a, b)",
    "np.sum(image[y, ky], ky)": "sc.sum(term, axes)",
    "np.sinh(image[y, x])": "functions of sc",
    "sum(image[y + ky, x], ky)": "sc.sum(term, axes)",
    "blur.tile(x=32)": "sc.Schedule().on('blur').tile(",
    "taps[ky, 0]": "sc.constant(",
    "taps[0][ky - 1]": "sc.constant(",
    "taps[image[y, x]]": "sc.constant(",
    "[1, 2, 1][ky]": "sc.constant",
    "taps * image[y, x]": "sc.Input",
    "x + k": "k, = sc.axes(k=3)",
    "k + x": "k, = sc.axes(k=3)",
    "k - 1": "k, = sc.axes(k=3)",
    "1 + k": "k, = sc.axes(k=3)",
    "k * 0.5": "k, = sc.axes(k=3)",
    "k.extent": "k, = sc.axes(k=3)",
    "x + 2 * k": "k, = ",
    "image[y, k]": "k, = sc.axes(k=3)",
    "sc.sum(1, (ky, k))": "k, = sc.axes(k=3)",
    "sc.axes(x=N)": 'N, = sc.sizes("N")',
    "sc.Input('a', (N, 3), 'int8')": 'N, = sc.sizes("N")',
    "sc.tune(blur, H=64, W=32)": "sizes={'H': 64, 'W': 32}",
    "sc.compile(blur, W=32)": "sizes={'W': 32}",
    "sc.tune(blur, image=taps)": "{'image': ...}",
    "sc.tune(blur, minutes=1)": "no option minutes",
}


@pytest.mark.parametrize("text", SLIPS)
def test_a_slip_is_answered_with_the_right_spelling(text):
    with pytest.raises(sc.Error) as caught:
        eval(text)
    assert SLIPS[text] in str(caught.value)


def test_a_file_gets_the_same_answers(tmp_path):
    start = 'a = Input("a", (9,), "int8")\nx, = axes(x=7)\nk = axes(k=3)\nf = Func("f")\n'
    for line, spelling in {"f[x] = a(x)": r"a\[x\]", "f[x] = sum(a[x + k], k)": r"k, = sc.axes\(k=3\)"}.items():
        (tmp_path / "slip.conv").write_text(start + line)
        with pytest.raises(sc.AlgorithmError, match=spelling):
            sc.load(tmp_path / "slip.conv")


def test_every_directive_is_known_as_one():
    assert set(DIRECTIVES) == {name for name in vars(sc.Schedule) if name[0] != "_"} - {"on", "parse"}


def test_what_is_no_slip_still_works():
    numbers = np.float32(2), np.int8(2), np.float64(2), ml_dtypes.bfloat16(2), np.array(2)
    assert {repr(two * blur[y, x] / 1.0) for two in numbers} <= {repr(two * blur[y, x] / 1.0) for two in (2, 2.0)}
    assert repr(np.int64(7) - x) == repr(7 - x) and repr(np.int64(7) < x) == repr(x > 7)
    assert repr(np.prod(image.shape)) == repr(H * W)
    assert len(k + N) == len((y,) + k) == len(N * 2) == 2 and isinstance(k, tuple)
    assert not hasattr(blur, "tile") and not hasattr(blur, "size") and pickle.loads(pickle.dumps(blur)).name == "blur"
