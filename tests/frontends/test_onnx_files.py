"""Models however they were saved, damaged ones, and those that cannot be run."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import Graph, alexnet_in_small, assert_close, expected

import schedconv as sc
from schedconv.onnx import load


def small():
    g = Graph()
    x = g.norm(g.Conv(g.input(2, 3, 6, 6, open_batch=True), g.filters(4, 3, 3, 3), pads=[1] * 4, name="layer"), 4)
    x = g.Reshape(g.MaxPool(g.Relu(x), kernel_shape=[2, 2], strides=[2, 2]), np.int64([0, -1]))
    g.Softmax(g.Gemm(x, g.filters(5, 36), g.normal(5), transB=1), axis=1)
    return g


(IMAGES,) = small().arrays
WANT = expected(small().model(), IMAGES)


def run(source, **options):
    return load(source, device="simulator", **options)(IMAGES)


def with_external_data(folder, location="weights.bin", **options):
    folder.mkdir(exist_ok=True)
    onnx.save(
        small().model(),
        folder / "model.onnx",
        save_as_external_data=True,
        location=location,
        size_threshold=0,
        **options,
    )
    return folder / "model.onnx"


def point_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


@pytest.mark.filterwarnings("ignore:The onnxtxt")
@pytest.mark.parametrize(
    "name", ["model.onnx", "my möd el.ONNX", "model", "model.json", "model.textproto", "m.onnxtxt"]
)
def test_a_file_of_any_name_and_format(tmp_path, name):
    onnx.save(small().model(), tmp_path / name)
    assert_close(run(tmp_path / name), WANT)
    assert_close(run(str(tmp_path / name)), WANT)


def test_a_text_model_with_a_mark_and_windows_lines(tmp_path):
    onnx.save(small().model(), path := tmp_path / "model.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert_close(run(path), WANT)


def test_a_model_in_memory_is_left_as_it_was():
    model = small().model()
    helper.set_model_props(model, {"labels": "cat\ndog"})
    before = model.SerializeToString()
    net = load(model, "float16", device="simulator")
    assert model.SerializeToString() == before and net.metadata["labels"] == "cat\ndog"
    assert_close(run(before), WANT)


def test_old_habits_of_exporters():
    model = small().model()
    graph = model.graph
    nodes = list(graph.node)[::-1]
    for tensor in graph.initializer:  # listed as inputs too, and with no raw bytes
        elements = numpy_helper.to_array(tensor)
        tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, elements.shape, elements.ravel().tolist()))
        graph.input.insert(0, helper.make_tensor_value_info(tensor.name, tensor.data_type, elements.shape))
    graph.input[-1].type.tensor_type.shape.dim[0].dim_value = -1
    del graph.node[:]
    graph.node.extend(nodes)
    assert_close(run(model), WANT)


def test_a_sparse_constant():
    g = Graph()
    model = g.model(g.Add(g.input(2, 3), "sparse"))
    values, places = (
        numpy_helper.from_array(np.float32([5, 7]), "sparse"),
        numpy_helper.from_array(np.int64([[0, 1], [1, 2]])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, (2, 3)))
    assert_close(load(model, device="simulator")(*g.arrays), [g.arrays[0] + np.float32([[0, 5, 0], [0, 0, 7]])])


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_is_found_beside_the_model(tmp_path, monkeypatch, one_file):
    path = with_external_data(tmp_path / "folder", all_tensors_to_one_file=one_file)
    assert_close(run(path), WANT)
    monkeypatch.chdir(path.parent)
    assert_close(run("model.onnx"), WANT)
    with pytest.raises(sc.ArgumentError, match="load the model by its path"):
        load(onnx.load(path, load_external_data=False))


def test_a_download_cache_of_links(tmp_path):
    blobs, snapshot = with_external_data(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for name, blob in (("model.onnx", "a1"), ("weights.bin", "b2")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    assert_close(run(snapshot / "model.onnx"), WANT)


@pytest.mark.parametrize("way", ["../weights.bin", "..\\weights.bin", "absolute", "link", "inner/../../weights.bin"])
def test_external_data_is_never_read_from_elsewhere(tmp_path, way):
    path = with_external_data(tmp_path / "folder")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link").symlink_to(outside)
    point_at(path, str(outside) if way == "absolute" else way)
    with pytest.raises(sc.ArgumentError, match="outside the model's folder"):
        load(path)


def test_external_data_that_is_missing_or_short(tmp_path):
    path, data = with_external_data(tmp_path), tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(sc.ArgumentError, match="cut short"):
        load(path)
    for location in ("other.bin", "", "a\0b"):
        point_at(path, location)
        with pytest.raises(sc.ArgumentError, match=r"no such file beside|is damaged"):
            load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no ONNX model"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "no ONNX model"),
        (b"version https://git-lfs.example/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (small().model().SerializeToString()[:700], "damaged"),
    ],
    ids=["empty", "picture", "pointer", "cut"],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(sc.ArgumentError, match=f"model.onnx.*{message}"):
        load(path)


def test_what_is_no_file(tmp_path):
    for source, message in ((tmp_path / "none.onnx", "cannot read"), (tmp_path, "cannot read"), (3, "must be a path")):
        with pytest.raises(sc.ArgumentError, match=message):
            load(source)


@pytest.mark.parametrize("graph", [small, alexnet_in_small])
def test_any_changed_byte_gives_a_network_or_one_of_our_errors(graph):
    model, random, loaded = graph().model(), np.random.default_rng(0), 0
    data, weights = model.SerializeToString(), [tensor.raw_data for tensor in model.graph.initializer]
    structure = np.ones(len(data), bool)
    for elements in (elements for elements in weights if len(elements) > 16):
        structure[data.index(elements) :][: len(elements)] = False
    for place in np.flatnonzero(structure).repeat(2):
        changed = bytearray(data)
        changed[place] = random.choice([0, 1, 2, 3, 7, 127, data[place] ^ 1, random.integers(256)])
        try:
            loaded += bool(load(changed, "float16").outputs)
        except sc.Error:
            continue
    assert 0 < loaded < structure.sum()


def test_each_missing_operator_is_listed_once_with_its_count():
    g = Graph()
    x = g.input(2, 3)
    for _ in range(500):
        x = g.Relu(g.Sinh(x))
    g.nodes.append(helper.make_node("Relu", [g.Hardmax(x)], ["end"], "own", domain="com.example"))
    with pytest.raises(
        sc.AlgorithmError, match=r": Sinh \(500 nodes\), Hardmax \(1 node\), com.example.Relu \(1 node\)$"
    ):
        load(g.model())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.Conv(x, g.filters(4, 2, 3, 3), name="odd"), "node Conv 'odd': the channels"),
        (lambda g, x: g.Conv(x, g.filters(4, 3, 7, 7)), "a window of 7 does not fit an axis of 6"),
        (lambda g, x: g.Conv(x, g.filters(4, 3, 3, 3), strides=[1]), "strides are .1., and must be 2 numbers"),
        (lambda g, x: g.Conv(x, g.filters(4, 3, 3, 3), auto_pad="SAME"), "auto_pad is 'SAME'"),
        (lambda g, x: g.Conv(x, g.filters(4, 3, 3, 3), colour=1), "'colour' is unknown to opset 17"),
        (lambda g, x: g.Conv(x, g.filters(4, 3, 3, 3) * 1e6), "too large for float16"),
        (lambda g, x: g.Conv(x), "it has 1 inputs"),
        (lambda g, x: g.MaxPool(x), "lacks the attribute kernel_shape"),
        (lambda g, x: g.norm(x, 3, training_mode=1), "training mode"),
        (lambda g, x: g.norm(x, 4), r"statistics of \(4\) do not fit"),
        (lambda g, x: g.Dropout(x, np.float32(0.5), np.True_), "training mode"),
        (lambda g, x: g.Add(x, g.normal(5)), "do not broadcast"),
        (lambda g, x: g.Add(x, np.int64(1)), "must have one type"),
        (lambda g, x: g.Reshape(x, np.int64([1, 100])), r"shape \(N, 3, 6, 6\) cannot take the shape \(1, 100\)"),
        (lambda g, x: g.Gather(x, np.int64([3]), axis=1), "from 3 to 3, outside axis 1"),
        (lambda g, x: g.Transpose(x, perm=[0, 1, 1, 2]), "names an axis twice"),
        (lambda g, x: g.Split(x, np.int64([1, 1]), axis=1, outputs=2), "do not make up axis 1"),
        (lambda g, x: g.DepthToSpace(x, blocksize=2), "no image that blocks of 2 divide"),
        (lambda g, x: g.Resize(x, "", np.float32([1, 1, 0, 2])), "scales must be above 0"),
        (lambda g, x: g.Pad(x, np.int64([1, 1])), "must be 8 lengths"),
        (lambda g, x: g.Reshape(x, g.input(2, dtype="int64")), "its shape must be a constant"),
        (lambda g, x: g.Softmax(x, axis=4), "axis 4 of a tensor that has 4"),
        (lambda g, x: g.MatMul(x, g.normal(5, 2)), "cannot be multiplied"),
        (lambda g, x: g.Relu("ghost"), "nothing defines 'ghost'"),
        (lambda g, x: g.Add(x, g.Relu("add1")), "read each other"),
    ],
)
def test_a_node_that_cannot_be_run_is_named(build, message):
    g = Graph()
    build(g, g.input(2, 3, 6, 6, open_batch=True))
    with pytest.raises(sc.AlgorithmError, match=message):
        load(g.model(), "float16")


def test_too_many_nodes_are_refused_before_any_is_read():
    g = Graph()
    model = g.model(g.Relu(g.input(3)))
    model.graph.node.extend([onnx.NodeProto()] * 100_000)
    with pytest.raises(sc.AlgorithmError, match="may have 100,000 nodes, and the model has 100,001"):
        load(model)


def test_an_old_opset_is_refused_with_a_way_out():
    g = Graph(opset=8)
    with pytest.raises(sc.AlgorithmError, match=r"opset 8.*version_converter"):
        load(g.model(g.Relu(g.input(3))))


def test_a_model_that_fits_only_some_lengths_needs_shapes():
    model = small().model()
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    with pytest.raises(sc.AlgorithmError, match=r"cannot be multiplied, where .*height is 1024.* shapes="):
        load(model)
    assert_close(run(model, shapes={"input0": (None, None, 6, 6)}), WANT)
    assert load(model, shapes={"input0": [2, 3, 6, 6]}).inputs[0].shape == (2, 3, 6, 6)
    for wrong in ({"image": (1,)}, {"input0": (1, 4, 6, 6)}, {"input0": (1, 3, 0, 6)}, {"input0": 6}, (1, 3, 6, 6)):
        with pytest.raises(sc.ArgumentError, match="shape"):
            load(model, shapes=wrong)


@pytest.mark.parametrize("option", [{"dtype": "int8"}, {"dtype": float}, {"device": "gpu"}, {"arch": "sm_1"}])
def test_a_wrong_option_shows_at_load(option):
    with pytest.raises(sc.Error, match=next(iter(option))):
        load(small().model(), **option)
