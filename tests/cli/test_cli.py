"""The command line, as a user types it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

import schedconv as sc
from schedconv.cli import main

ROOT = Path(__file__).parents[2]
BLUR = str(ROOT / "examples/blur.conv")
PHOTO = data.astronaut()[100:124, 200:236]
BOX = "weights=[" + "1 " * 25 + "] / 25"
LINE = 'N, = sizes("N")\nv = Input("v", (N,), "int16")\ni, = axes(i=N)\nf = Func("f")\nf[i] = v[i] * 2\n'


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        assert main(list(map(str, words))) == code, capsys.readouterr().err
        out, run.err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out

    return run


def blurred(pixels):
    return ndimage.uniform_filter(pixels.astype(float), 5, mode="reflect", axes=(0, 1))


def assert_picture(path, want):
    assert np.abs(np.asarray(Image.open(path)) - want).max() <= 0.51


def test_auto_is_the_schedule_for_the_sizes_given(cli):
    algorithm, words = sc.load(BLUR).algorithm, ("-s", "auto", "--arch", "sm_90", "--json")
    small = sc.compile(algorithm, device="simulator", sizes={"H": 64, "W": 64})
    assert (
        cli("show", BLUR, *words)["schedule"]
        == str(sc.compile(algorithm, device="simulator").schedule)
        != str(small.schedule)
    )
    assert cli("report", BLUR, "H=64", "W=64", *words)["blocks"] == small.report(H=64, W=64).blocks


def test_show(cli):
    file = sc.load(BLUR)
    tuned, basic = (sc.compile(file.algorithm, file.schedules[name], device="simulator") for name in ("tuned", "basic"))
    show = ("show", BLUR, "--arch", "sm_90")
    assert cli(*show) == tuned.source and not cli.err
    assert cli(*show, "-s", "basic", "--as", "loops") == basic.loops
    assert cli(*show, "-s", "Schedule().tile(y=32, x=32)", "--as", "ir", "--json")["text"] == basic.ir
    assert cli(*show, "--after", "rings") == tuned.ir_after("rings")
    assert cli(*show, "-s", "basic", "--diff", "tuned") == basic.diff(tuned)


def test_a_terminal_gets_colours(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[" in cli("show", BLUR) and "\x1b[" in cli("report", BLUR, "H=64", "W=64")


def test_report(cli):
    found = cli("report", BLUR, "-s", "basic", "H=8192", "W=8192", "--card", "RTX 4090", "--json")
    assert (found["flops_per_loaded_byte"], found["blocks"], found["card"]["arch"]) == (0.25, 65536, "sm_89")
    Image.fromarray(PHOTO).save("photo.png")
    assert "H = 24, W = 36" in cli("report", BLUR, "image=photo.png", "--picture", "out/tile.svg")
    assert "<svg" in Path("out/tile.svg").read_text()


def test_compare(cli):
    found = cli("compare", BLUR, "-s", "basic", "-s", "tiled", "H=512", "W=512", "--roofline", "roof.png", "--json")
    assert [(row["name"], row["right"]) for row in found["rows"]] == [("basic", True), ("tiled", True)]
    assert Image.open("roof.png").width > 500
    assert "refused" in cli("compare", BLUR, "-s", "Schedule().tile(z=1)", "H=8", "W=8", code=1)


def test_a_refused_last_schedule_stops_no_other(cli):
    Path("bad.conv").write_text(LINE + "fine = Schedule().tile(i=64)\nhuge = Schedule().tile(i=4096)")
    assert cli("report", "bad.conv", "-s", "fine", "N=128", "--json")["blocks"] == 2
    assert [row["right"] for row in cli("compare", "bad.conv", "N=128", "--json", code=1)["rows"]] == [True, None]


def test_check(cli, monkeypatch):
    Path("line.conv").write_text(LINE + 'staged = Schedule().tile(i=8).stage(v, "shared")')
    found = cli("check", "line.conv", "-n", "5", "--json")
    assert found["right"] and found["cases"] == 6
    Path("bad.conv").write_text(LINE + "huge = Schedule().tile(i=4096)\nfine = Schedule()")
    found = cli("check", "bad.conv", "-n", "1", "--json", code=1)
    assert found["cases"] == 3 and [failure[:5] for failure in found["failures"]] == ["huge:"]
    monkeypatch.setattr("schedconv.lower.stages.copies.Filler.statements", lambda *_, **__: ())
    assert 'stage("v", "shared")' in cli("check", "line.conv", "--device", "simulator", code=1)


def test_export(cli):
    assert cli("export", BLUR, BOX, "-o", "c", "--name", "box", "--json") == {"source": "c/box.cu", "header": "c/box.h"}
    assert "box_launch(const float* image, float* blur," in Path("c/box.h").read_text()


def test_the_commands_on_tensor_cores(cli):
    Path("layer.conv").write_text(
        'image, w = Input("image", (1, 4, 6, 16), "float16"), Input("w", (8, 3, 3, 16), "float16")\n'
        'output = library.conv_layer(image, w, padding=1, layout="NHWC")\n'
        'cores = Schedule().tile(y=4, x=6, f=8).persist(teams=2).tensorize(("y", "x"), "f", "c", pitch=8, rows=16)\n'
    )
    assert "mma.sync" in cli("show", "layer.conv")
    (row,) = cli("compare", "layer.conv", "--card", "A100", "--json")["rows"]
    assert row["right"] and row["report"]["tensor_flops"] and row["report"]["card"]["tensor_teraflops"] == 312


def test_run_filters_a_photograph_however_it_was_saved(cli):
    grey, alpha, turned = PHOTO[:, :, 0], PHOTO[:, :, 1], Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(PHOTO).save("plain.png")
    Image.fromarray(PHOTO).transpose(Image.Transpose.ROTATE_90).save("turned.PNG", exif=turned)
    Image.fromarray(PHOTO).convert("CMYK").save("print.tiff")
    Image.fromarray(np.dstack([PHOTO, alpha])).save("clear.png")
    Image.fromarray(grey).save("grey.bmp")
    Image.fromarray(grey).convert("P").save("palette.png")
    Image.fromarray(grey.astype("uint16") * 257).save("deep.png")
    wants = dict.fromkeys(["plain.png", "turned.PNG", "print.tiff"], blurred(PHOTO))
    wants |= {"clear.png": np.dstack([blurred(PHOTO), alpha]), "deep.png": blurred(grey.astype(float) * 257)}
    for name, want in (wants | dict.fromkeys(["grey.bmp", "palette.png"], blurred(grey))).items():
        cli("run", BLUR, "-s", "basic", f"image={name}", BOX, "-o", "out.png")
        assert_picture("out.png", want)


@pytest.mark.parametrize(("shape", "layout"), [("(H, W, 3)", "yxc"), ("(3, H, W)", "cyx"), ("(1, C, H, W)", "ncyx")])
def test_run_fits_a_photograph_to_the_declared_axes(cli, shape, layout):
    declared = (
        f'C, H, W = sizes("C H W")\nimage, w = Input("image", {shape}, "uint8"), Input("weights", (5, 5), "float32")\n'
    )
    result = f'f = correlate(image, w, layout="{layout}")'
    Path("rgb.conv").write_text(declared + result)
    Image.fromarray(PHOTO).save("photo.png")
    cli("run", "rgb.conv", "image=photo.png", BOX, "-o", "out.png")
    assert_picture("out.png", blurred(PHOTO))


def test_a_result_is_on_the_scale_of_the_photograph_whatever_comes_first(cli):
    inputs = 'H, W = sizes("H W")\na, mask = Input("a", (H, W), "float32"), Input("mask", (H, W), "uint8")\n'
    Path("mask.conv").write_text(
        inputs + 'y, x = axes(y=H, x=W)\nf = Func("f")\nf[y, x] = select(mask[y, x] > 99, a[y, x], 0)'
    )
    Image.fromarray(PHOTO).save("photo.png")
    Image.fromarray(PHOTO[:, :, 0]).save("mask.png")
    for words in (["a=photo.png", "mask=mask.png"], ["mask=mask.png", "a=photo.png"]):
        cli("run", "mask.conv", *words, "-o", "out.png")
        assert_picture("out.png", PHOTO * (PHOTO[:, :, :1] > 99))


def test_run_on_arrays_and_text(cli):
    np.save("in.npy", np.asfortranarray(PHOTO[:, :, 0]).astype(">f8"))
    Path("box.csv").write_text("\ufeffsep=;\r\n" + "0,04;0,04;0,04;0,04;0,04\r\n" * 5, "utf-8")
    found = cli("run", BLUR, "image=in.npy", "weights=box.csv", "-o", "out.npy", "--json")
    assert found["outputs"] == {"blur": {"shape": [24, 36], "dtype": "float32", "file": "out.npy"}}
    np.testing.assert_allclose(np.load("out.npy"), blurred(PHOTO[:, :, 0]), rtol=1e-5)
    Path("line.conv").write_text(LINE)
    assert cli("run", "line.conv", "v=1, -2, 3") == "2 -4 6\n"
    assert cli("run", "line.conv", "v=7", "--json")["outputs"]["f"]["values"] == [14]


def test_run_on_bfloat16(cli):
    Path("line.conv").write_text(LINE.replace("int16", "bfloat16").replace("v[i] * 2", "cast(v[i] * 2, v.dtype)"))
    assert cli("run", "line.conv", "v=0.5 257") == "1 512\n"
    for dtype in ("bfloat16", "float64"):
        np.save("in.npy", np.array([0.5, 257], dtype))
        cli("run", "line.conv", "v=in.npy", "-o", "out.npy")
        np.testing.assert_array_equal(np.load("out.npy"), np.float32([1, 512]), strict=True)


MISTAKES = {
    "No such command": ["draw"],
    "Missing argument": ["show"],
    "cannot read missing.conv": ["show", "missing.conv"],
    "bad.conv:1:5: expected a value": ["show", "bad.conv"],
    "unknown schedule 'fast'": ["show", BLUR, "-s", "fast"],
    "unknown architecture": ["show", BLUR, "--arch", "sm_1"],
    "leave out one": ["show", BLUR, "--as", "sass", "--diff", "basic"],
    "missing size W": ["report", BLUR, "H=8"],
    "plain digits": ["report", BLUR, "H=8,192", "W=8"],
    "given twice": ["report", BLUR, "H=8", "H=8"],
    "expected NAME=VALUE": ["run", BLUR, "photo.png"],
    "unknown name 'img'": ["run", BLUR, "img=photo.png"],
    "missing input weights": ["run", BLUR, "image=photo.png", "-o", "old.png"],
    "cannot read none.png": ["run", BLUR, "image=none.png", BOX, "-o", "old.png"],
    "cannot read cut.png": ["run", BLUR, "image=cut.png", BOX, "-o", "old.png"],
    "cannot read objects.npy": ["run", BLUR, "image=objects.npy", BOX, "-o", "old.png"],
    "is declared 5x5": ["run", BLUR, "image=photo.png", "weights=1 2 1", "-o", "old.png"],
    "would overwrite photo.png": ["run", BLUR, "image=photo.png", BOX, "-o", "./photo.png"],
    "what kind of file": ["run", BLUR, "image=photo.png", BOX, "-o", "old.xyz"],
    "cannot write old.png/x.png": ["run", BLUR, "image=photo.png", BOX, "-o", "old.png/x.png"],
    "say where": ["run", BLUR, "image=photo.png", BOX],
    "seconds must be a number above 0": ["tune", BLUR, "H=8", "W=8", "--seconds", "0"],
    "missing size H, W": ["tune", BLUR],
    "cannot hold 0.5": ["run", "line.conv", "v=0.5"],
    "which is no image": ["run", "line.conv", "v=1 2", "-o", "old.png"],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_a_message_and_changes_no_file(cli, tmp_path, message):
    Image.fromarray(PHOTO).save("photo.png")
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:200])
    np.save("objects.npy", np.array([None]))
    for name, text in {"old.png": "kept", "bad.conv": "a = ", "line.conv": LINE}.items():
        Path(name).write_text(text)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cli(*MISTAKES[message], code=2) == "" and message in cli.err and len(cli.err) < 400
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_tune_stores_what_later_commands_find(cli, records, monkeypatch):
    monkeypatch.setattr("schedconv.tools.tuner.Search.propose", lambda _: None)
    Path("line.conv").write_text(LINE + "own = Schedule().tile(i=96)\n")
    found = cli("tune", "line.conv", "v=1 2 3", "--seconds", 600, "--workers", 1, "--device", "simulator", "--json")
    assert found["sizes"] == {"N": 3} and found["microseconds"] is None and "ranks by the model" in cli.err
    assert found["counts"]["ranked"] == 2 and Path(found["path"]).parent.parent == records
    Path("line.conv").write_text(LINE)
    assert cli("show", "line.conv", "--arch", "sm_90", "--json")["schedule"] == found["schedule"]


def test_an_error_is_json_too(cli):
    assert "missing size" in cli("report", BLUR, "--json", code=2)["error"]


def test_it_runs_as_a_program(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run([sys.executable, "-m", "schedconv", "show", "none"], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (2, b"error: cannot read none: No such file or directory\n")


def test_complex_arrays_go_in_and_out_and_are_no_image(cli):
    declared = 'N, = sizes("N")\nx, = axes(x=N)\nz = Input("z", (N,), "complex64")\nf = Func("f")\n'
    Path("turn.conv").write_text(declared + "f[x] = z[x] * complex(0, 1)\n")
    np.save("z.npy", [1 + 2j, 3])
    cli("run", "turn.conv", "z=z.npy", "-o", "f.npy")
    assert np.load("f.npy").tolist() == [-2 + 1j, 3j]
    assert cli("run", "turn.conv", "z=z.npy", "--json")["outputs"]["f"]["values"] == [[-2, 1], [0, 3]]
    cli("run", "turn.conv", "z=z.npy", "-o", "f.png", code=2)
    assert "which is no image" in cli.err


def test_explore_writes_a_page_of_the_files_schedules(cli):
    Image.fromarray(PHOTO).save("photo.png")
    assert cli("explore", BLUR, "image=photo.png", "--whole") == "blur.html\n"
    page = Path("blur.html").read_text(encoding="utf-8")
    assert all(f'"name":"{name}"' in page for name in sc.load(BLUR).schedules) and "data:image/png" in page
    assert cli("explore", BLUR, "-s", "basic", "-s", "auto", "H=9", "-o", "a/b.htm", "--json") == {"page": "a/b.htm"}
    assert "ends with .html" in cli("explore", BLUR, "-o", "photo.png", "--json", code=2)["error"]
    assert "--batch is for an .onnx" in cli("explore", BLUR, "--batch", 2, "--json", code=2)["error"]
