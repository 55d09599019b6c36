"""`schedconv run` and `schedconv export` on ONNX models, as a user types it."""

import json
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import onnx
import pytest
import tifffile
from onnx_models import Graph
from PIL import Image
from scipy.special import expit, softmax
from test_cli import BLUR, cli  # noqa: F401

import schedconv.onnx
from schedconv.cli import models

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
COLOURS = {"red.png": (250, 10, 30), "green.png": (20, 200, 90), "blue.png": (0, 60, 255)}
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def save(name, operators, labels=None, element=onnx.TensorProto.FLOAT, **shapes):
    """A chain of operators, the first of which reads all the inputs."""
    helper, nodes, values = onnx.helper, [], list(shapes)
    for operator in operators.split():
        nodes.append(helper.make_node(operator, values, values := [operator.lower()]))
    *inputs, output = (helper.make_tensor_value_info(n, element, shapes.get(n)) for n in (*shapes, *values))
    graph = helper.make_graph(nodes, "chain", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {"labels": labels} if labels else {})
    onnx.save(model, name)
    return name


@pytest.fixture
def run(cli):  # noqa: F811
    """In a folder with photographs of one colour each, and a model whose scores are the mean of each colour."""
    for name, colour in COLOURS.items():
        Image.new("RGB", (9, 7), colour).save(name)
    save("colour.onnx", "GlobalAveragePool Flatten", "red\ngreen\nblue", image=("batch", 3, 4, 6))

    def run(*words, code=0):
        result = cli("run", *words, "--device", "simulator", code=code)
        run.err = cli.err
        return result

    return run


def scores(name):
    return (np.array(COLOURS[name]) / 255 - MEAN) / STD


def probabilities(result):
    return [guess["probability"] for guess in sorted(result["classes"], key=lambda guess: guess["index"])]


def seen(run, photo, shape, *options):
    """What a model with this input is given."""
    run(save("same.onnx", "Identity", image=shape), photo, *options, "-o", "seen.npy")
    return np.load("seen.npy")


def test_an_open_length_follows_the_photograph(run):
    Image.fromarray(PIXELS).save("photo.png")
    whole = seen(run, "photo.png", ("n", 3, "h", "w"), "--mean", 0, "--std", "1/255")
    np.testing.assert_allclose(whole[0], PIXELS.transpose(2, 0, 1), atol=1e-3)
    assert seen(run, "photo.png", ("n", 3, 8, "w")).shape == (1, 3, 8, 12)
    assert seen(run, "photo.png", ("n", "h", 3, 3)).shape == (1, 2, 3, 3)


def test_it_prints_the_likeliest_classes_of_each_photograph(run):
    red, blue = (softmax(scores(name)) for name in ("red.png", "blue.png"))
    assert run("colour.onnx", "red.png", "image=blue.png", "--top", 2).splitlines() == [
        *("red.png", f"{red[0]:8.1%}  red", f"{red[2]:8.1%}  blue"),
        *("blue.png", f"{blue[2]:8.1%}  blue", f"{blue[1]:8.1%}  green"),
    ]
    assert not run.err


@pytest.mark.parametrize("batch", ["batch", 1, 2, 4])
def test_any_number_of_photographs_fits_any_batch(run, batch, monkeypatch):
    monkeypatch.setattr(models, "_MOST_PHOTOS", 2)
    found = run(save("m.onnx", "GlobalAveragePool", image=(batch, 3, 4, 4)), *COLOURS, "--json")["results"]
    assert [(each["file"], each["classes"][0]["label"]) for each in found] == list(zip(COLOURS, "012"))
    np.testing.assert_allclose([probabilities(r) for r in found], [softmax(scores(n)) for n in COLOURS], atol=1e-5)


@pytest.mark.parametrize(("last", "function"), [("Softmax", softmax), ("Sigmoid", expit)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_probabilities_are_left_as_they_are(run, last, function, dtype):
    model = save("m.onnx", f"GlobalAveragePool Flatten {last}", image=(1, 3, 4, 4))
    (found,) = run(model, "green.png", "--dtype", dtype, "--json")["results"]
    np.testing.assert_allclose(probabilities(found), function(scores("green.png")), atol=1e-2)


def test_a_photograph_is_normalised_in_the_models_layout(run):
    Image.fromarray(PIXELS).save("photo.png")
    want = (PIXELS[None] / 255 - MEAN) / STD
    np.testing.assert_allclose(seen(run, "photo.png", (1, 4, 6, 3)), want, atol=1e-5)
    np.testing.assert_allclose(seen(run, "photo.png", ("n", 3, 4, 6)), want.transpose(0, 3, 1, 2), atol=1e-5)
    own = seen(run, "photo.png", (1, 4, 6, 3), "--mean", "[10 20 30] / 255", "--std", "1/255")
    np.testing.assert_allclose(own[0], PIXELS - [10, 20, 30], atol=1e-3)
    grey = np.asarray(Image.fromarray(PIXELS).convert("L")) / 255
    np.testing.assert_allclose(seen(run, "photo.png", (1, 1, 4, 6))[0, 0], grey, atol=0.51 / 255)


def test_a_photograph_is_scaled_and_cropped_at_its_centre(run):
    ramp = np.tile(np.arange(200, dtype=np.uint8), (80, 1))
    for name, pixels in (("wide.png", ramp), ("tall.png", ramp.T), ("deep.png", ramp.astype(np.uint16) * 257)):
        Image.fromarray(pixels).save(name)
        got = seen(run, name, (1, 3, 4, 4), "--mean", 0, "--std", "1/255")[0]
        want = np.broadcast_to([69.5, 89.5, 109.5, 129.5], got.shape)
        np.testing.assert_allclose(got.mT if name == "tall.png" else got, want, atol=0.01, err_msg=name)


def test_a_photograph_is_seen_alike_however_it_was_saved(run):
    plain, turned = Image.fromarray(PIXELS[:, :, 0]), Image.Exif()
    turned[0x0112] = 6
    plain.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=turned)
    Image.fromarray(PIXELS[:, :, 0] / np.float32(255)).save("float.tiff")
    for mode in (modes := ("L", "LA", "P", "RGBA", "CMYK")):
        plain.convert(mode).save(f"{mode}.tiff")
    got = seen(run, "turned.png", ("n", 4, 6, 3), "float.tiff", *(f"{mode}.tiff" for mode in modes))
    np.testing.assert_allclose(got, [(PIXELS[:, :, :1] / 255 - MEAN) / STD] * 7, atol=1e-5)


def test_a_model_sees_and_writes_all_sixteen_bits(run):
    deep, raw = PIXELS.astype(np.uint16) * 251, ("--mean", 0, "--std", 1)
    imagecodecs.imwrite("deep.png", deep)
    tifffile.imwrite("deep.tif", np.moveaxis(deep, 2, 0), photometric="rgb", planarconfig="separate", byteorder=">")
    for name in ("deep.png", "deep.tif"):
        np.testing.assert_allclose(seen(run, name, (1, 4, 6, 3), *raw)[0], deep / 65535, atol=1e-7)
        run("same.onnx", name, *raw, "-o", "out.png")
        np.testing.assert_array_equal(imagecodecs.imread("out.png"), deep)


def test_each_page_of_a_stack_is_an_example(run):
    pages = np.uint8([np.full((4, 6, 3), COLOURS[name]) for name in ("blue.png", "green.png")])
    tifffile.imwrite("stack.tif", pages, photometric="rgb")
    lines = run("colour.onnx", "stack.tif", "red.png", "--top", 1).splitlines()
    assert lines[::2] == ["stack.tif, page 0", "stack.tif, page 1", "red.png"]
    assert [line.split()[-1] for line in lines[1::2]] == ["blue", "green", "red"]


def test_measurements_need_their_own_scale(run):
    tifffile.imwrite("scan.tif", scan := PIXELS[:, :, 0].astype(np.int16) * 8 - 1000)
    run("colour.onnx", "scan.tif", code=2)
    assert "int16, which has no white; give --mean and --std" in run.err
    got = seen(run, "scan.tif", (1, 1, 4, 6), "--mean", -200, "--std", 400)
    np.testing.assert_allclose(got[0, 0], (scan + 200) / 400, rtol=1e-6)


def test_a_model_of_bytes_takes_the_stored_values(run):
    Image.fromarray(PIXELS).save("photo.png")
    run(save("m.onnx", "Identity", element=onnx.TensorProto.UINT8, image=(1, 4, 6, 3)), "photo.png", "-o", "seen.npy")
    np.testing.assert_array_equal(np.load("seen.npy"), PIXELS[None], strict=True)


def test_premultiplied_alpha_is_not_applied_twice(run):
    elements = np.dstack([PIXELS[:, :, 0] // 2, PIXELS[:, :, 0]])
    tifffile.imwrite("ink.tif", elements, photometric="minisblack", extrasamples=["assocalpha"])
    want = 1 + elements[:, :, 0] / 255 - elements[:, :, 1] / 255
    np.testing.assert_allclose(seen(run, "ink.tif", (1, 1, 4, 6))[0, 0], want, atol=1e-6)


def test_black_ink_on_a_transparent_ground_is_seen(run):
    Image.fromarray(np.dstack([0 * PIXELS, PIXELS[:, :, 0]])).save("ink.png")
    np.testing.assert_allclose(seen(run, "ink.png", (1, 4, 6, 1))[0, :, :, 0], 1 - PIXELS[:, :, 0] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "rosé, pale\nvert\nbleu".encode()),
        ("notepad.txt", "rosé,\xa0pale \r\nvert\r\nbleu\r\n\r\n".encode("utf-16")),
        ("sheet.csv", '"rosé, pale"\r\nvert\r\nbleu\r\n'.encode("cp1252")),
        ("list.json", json.dumps(["rosé, pale", "vert", "bleu"]).encode()),
        ("config.json", json.dumps({"id2label": {2: "bleu", 0: "rosé, pale", 1: "vert"}}).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_from_a_file(run, name, content):
    Path(name).write_bytes(content)
    (found,) = run("colour.onnx", "red.png", "--labels", name, "--json")["results"]
    assert [guess["label"] for guess in found["classes"]] == ["rosé, pale", "bleu", "vert"]


def test_stored_labels_that_do_not_fit_give_way_to_numbers(run):
    model = save("m.onnx", "GlobalAveragePool", "background\nred\ngreen\nblue", image=(1, 3, 4, 4))
    assert run(model, "blue.png", "--top", 1).endswith("%  2\n") and "metadata names 4" in run.err


def test_arrays_go_in_as_they_are(run):
    np.save("two.npy", two := np.arange(144).reshape(2, 3, 4, 6) % 50 / 9)
    np.save("one.npy", two[1])
    found = [each for name in ("two.npy", "one.npy") for each in run("colour.onnx", name, "--json")["results"]]
    assert [(each["file"], each.get("row")) for each in found] == [("two.npy", 0), ("two.npy", 1), ("one.npy", None)]
    want = softmax(two.mean((2, 3)), axis=1)[[0, 1, 1]]
    np.testing.assert_allclose([probabilities(each) for each in found], want, atol=1e-5)
    assert run("colour.onnx", "two.npy", "-o", "scores.csv") == ""
    np.testing.assert_allclose(np.loadtxt("scores.csv", delimiter=","), two.mean((2, 3)), rtol=1e-5)


def test_a_model_that_is_no_classifier(run):
    np.save("a.npy", [[1, 2]])
    np.save("b.npy", [[30, 40]])
    model = save("sum.onnx", "Add", a=(1, 2), b=(1, 2))
    assert run(model, "b=b.npy", "a=a.npy") == "31.0 42.0\n"
    assert run(model, "a=a.npy", "b=b.npy", "--json")["outputs"]["add"]["values"] == [[31, 42]]
    Image.fromarray(PIXELS).save("photo.png")
    model = save("open.onnx", "Relu", image=("n", 3, "h", "w"))
    run(model, "photo.png", "--shape", "image=N,3,4,6", "--mean", "100/255", "--std", 1, "-o", "dark.png")
    np.testing.assert_array_equal(Image.open("dark.png"), np.maximum(PIXELS, 100) - 100)


def test_the_profile_follows_the_classes(run):
    rows = run("colour.onnx", *COLOURS, "--profile", "--json")["profile"]["rows"]
    assert rows[-1]["shape"][0] == 3
    plain, profiled = run("colour.onnx", "red.png"), run("colour.onnx", "red.png", "--profile")
    assert profiled.startswith(plain) and rows[-1]["name"] in profiled.removeprefix(plain)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("colour.onnx", "give a photograph or a .npy file for the input image"),
        ("missing.onnx red.png", "cannot read missing.onnx"),
        ("cut.onnx red.png", "cut.onnx is damaged"),
        ("colour.onnx red.png cut.png", "cannot read cut.png as an image"),
        ("colour.onnx photo=red.png", "the model's inputs are image"),
        ("colour.onnx red.png row.npy", "photographs or one .npy file"),
        ("colour.onnx row.npy", "row.npy has shape (2,)"),
        ("colour.onnx row.npy --mean 0", "--mean is for photographs"),
        ("colour.onnx red.png --mean 124,116,104", "--mean is for pixels from 0 to 1"),
        ("colour.onnx red.png --mean 0.5,0.5", "--mean: "),
        ("colour.onnx red.png --std 0", "cannot be 0"),
        ("colour.onnx red.png --labels two.txt", "3 classes, and two.txt names 2"),
        ("colour.onnx red.png --labels from_one.json", "names by number"),
        ("colour.onnx red.png --labels red.png", "a label on each line"),
        ("colour.onnx red.png --top 1 -o out.npy", "--top is for the classes that are printed"),
        ("colour.onnx red.png -o red.png", "would overwrite red.png"),
        ("colour.onnx red.png -s tiled", "--schedule is for a .conv file"),
        ("any.onnx red.png", "trained on; give a size, as in --shape image=N,3,224,224"),
        ("open.onnx red.png small.png -o both.npy", "differ in size; run each alone, or give a size"),
        ("open.onnx red.png --shape 224", "--shape is as in"),
        ("open.onnx red.png --shape image=1x3x4x4", "no classifier; say where the result goes"),
        ("open.onnx red.png --shape image=1x3x4x4 --top 1", "--top is for a classifier"),
        ("row.onnx red.png", "no batch of grey or colour images"),
        ("row.onnx nan.npy", "not all finite"),
        ("sum.onnx row.npy", "expected NAME=FILE"),
        ("sum.onnx a=row.npy", "for the input b"),
    ],
)
def test_a_mistake_is_named(run, words, message):
    for name in ("colour.onnx", "red.png"):
        Path(name).with_stem("cut").write_bytes(Path(name).read_bytes()[:45])
    np.save("row.npy", [1, 2])
    np.save("nan.npy", [1, np.nan])
    Path("two.txt").write_text("red\ngreen\n")
    Path("from_one.json").write_text('{"1": "red", "2": "green", "3": "blue"}')
    save("open.onnx", "Relu", image=("n", 3, "h", "w"))
    save("any.onnx", "GlobalAveragePool Flatten", image=("n", 3, "h", "w"))
    Image.new("RGB", (4, 4)).save("small.png")
    save("row.onnx", "Identity", row=("n", 2))
    save("sum.onnx", "Add", a=(2,), b=(2,))
    assert run(*words.split(), code=2) == "" and message in run.err, run.err


@pytest.mark.parametrize("option", ["--top=1", "--labels=x", "--mean=0", "--dtype=float16", "--shape=x", "--profile"])
def test_a_models_option_is_refused_for_a_kernel(run, option):
    run(BLUR, option, code=2)
    assert f"{option.partition('=')[0]} is for an .onnx file" in run.err


@pytest.mark.parametrize("command", ["show", "report", "check", "compare", "tune"])
def test_only_run_and_export_take_a_model(cli, command):  # noqa: F811
    assert "only run, explore and export take" in cli(command, "model.ONNX", "--json", code=2)["error"]


@pytest.mark.parametrize("options", [("--arch", "sm_86"), pytest.param(("--device", "cpu"), marks=pytest.mark.cpu)])
def test_a_model_is_exported_with_its_weights_beside_it(cli, options):  # noqa: F811
    (g := Graph()).Conv(g.input(1, 16, 8, 8, open_batch=True, name="image"), g.filters(16, 16, 3, 3))
    g.inputs[0].type.tensor_type.shape.dim[2].dim_param = "rows"
    onnx.save(model := g.model(), "my net.onnx")
    assert "int64_t rows" in Path(cli("export", "my net.onnx", "--json", *options)["header"]).read_text()
    words = "--shape", "image=N,16,40,8", "--dtype", "float16", "--batch", 64, "-o", "out", "--json"
    paths = cli("export", "my net.onnx", *words, *options)
    assert list(paths) == ["source", "header", "weights"] and Path(paths["weights"]) == Path("out/my_net.weights")
    where = {"device": "cpu"} if "cpu" in options else {"device": "simulator", "arch": "sm_86"}
    net = schedconv.onnx.load(model, "float16", shapes={"image": (None, 16, 40, 8)}, **where)
    wanted = net.for_batch(64).kernel.export("wanted", "my_net", weights_file=True)
    assert [Path(path).read_bytes() for path in paths.values()] == [path.read_bytes() for path in wanted]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (("fixed.onnx", "--batch=2"), "that of fixed.onnx is fixed"),
        (("fixed.onnx", "x=1"), "leave out x=1"),
        (("fixed.onnx", "-s", "auto"), "leave out --schedule"),
        (("fixed.onnx", "--name", "a b"), "ASCII letters"),
        (("missing.onnx",), "missing.onnx"),
        *(((BLUR, option), "is for an .onnx file") for option in ("--batch=2", "--dtype=float16", "--shape=x")),
    ],
)
def test_an_export_refuses_what_is_not_for_its_file(cli, words, error):  # noqa: F811
    save("fixed.onnx", "Relu", x=(2, 3))
    assert error in cli("export", *words, "-o", "out", "--json", code=2)["error"] and not Path("out").exists()


def test_the_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    run("colour.onnx", "red.png", code=2)
    assert "[onnx]" in run.err


def test_explore_shows_a_models_kernels(cli):  # noqa: F811
    model = save("small.onnx", "Relu GlobalAveragePool", image=["N", 3, 8, 8])
    assert cli("explore", model, "--batch", 4) == "small.html\n"
    assert '"sizes":"N = 4"' in Path("small.html").read_text(encoding="utf-8")
    assert "leave out N=2" in cli("explore", model, "N=2", "--json", code=2)["error"]
