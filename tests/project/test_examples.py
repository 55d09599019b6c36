"""The lessons and the manual's samples run. Each checks its own results."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
from campaign import DIRECTIVES
from network_workloads import WORKLOADS
from PIL import Image
from safetensors.numpy import save_file
from scipy import ndimage
from skimage import data

ROOT = Path(__file__).parents[2]
LADDER, *OTHERS = sorted(ROOT.glob("examples/[0-9]*.py"))
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def run(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture
def photos(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return __import__("photos")


@pytest.fixture
def resnet_model(monkeypatch, tmp_path):
    """With the hub out of reach."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("resnet_model.hf_hub_download", Mock(side_effect=OSError("no route to the hub")))
    return __import__("resnet_model")


@pytest.mark.parametrize("lesson", OTHERS, ids=lambda path: path.stem)
def test_a_lesson_runs(lesson, tmp_path):
    done = run(lesson, cwd=tmp_path)
    if done.returncode and (unreachable := re.search("cannot download .*", done.stderr)):
        pytest.skip(unreachable[0])
    assert done.returncode == 0 and done.stdout, done.stderr
    assert done.stderr.count("run on the simulator") <= 1


def test_the_ladder_sharpens_the_photograph(tmp_path):
    done = run(LADDER, "--page", "ladder.html", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.count(" right ") == 6 + ("CPU" in done.stdout), done.stderr
    assert '"name":"cached_halo"' in (tmp_path / "ladder.html").read_text(encoding="utf-8")
    photo, bell = data.astronaut().astype(float), np.array([1, 4, 6, 4, 1]) / 16
    want = np.clip(3 * photo - 2 * ndimage.correlate(photo, np.outer(bell, bell)[:, :, None], mode="nearest"), 0, 255)
    assert np.abs(np.asarray(Image.open(tmp_path / "output/sharpened.png")) - want).max() <= 0.51


def test_the_ladder_takes_a_users_file_and_never_overwrites_it(tmp_path):
    Image.fromarray(data.astronaut()[:9, :31]).save(path := tmp_path / "my photo.png")
    before = path.read_bytes()
    assert run(LADDER, path, "--output", "new.png", cwd=tmp_path).returncode == 0
    assert Image.open(tmp_path / "new.png").size == (31, 9)
    assert "would overwrite" in run(LADDER, path, "--output", path.name, cwd=tmp_path).stderr
    assert path.read_bytes() == before


def test_a_photograph_reads_alike_however_it_was_saved(photos, tmp_path):
    grey = data.astronaut()[100:120, 200:230, 0]
    plain, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    plain.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(grey.astype("uint16") * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey.astype("float32") / 255).save(tmp_path / "float.tiff")
    for mode in ("L", "LA", "P", "RGB", "RGBA", "CMYK"):
        plain.convert(mode).save(tmp_path / f"{mode}.tiff")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(photos.load(path), np.stack([grey / 255] * 3), atol=1e-6, err_msg=path.name)


def test_a_file_that_is_no_photograph_gets_a_message(photos, tmp_path):
    Image.fromarray(data.astronaut()).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:999])
    for path in (cut, tmp_path / "missing.png", tmp_path, Path(__file__)):
        with pytest.raises(SystemExit, match="cannot read"):
            photos.load(path)


def test_a_local_resnet_needs_no_network(resnet_model, capsys):
    """The benchmark's ResNet-50, under timm's names."""
    module, renamed = WORKLOADS["resnet50"].module(), {"0.0": "conv1", "0.1": "bn1", "21": "fc"}
    blocks = [f"layer{stage}.{n}" for stage, count in enumerate((3, 4, 6, 3), 1) for n in range(count)]
    for place, block in enumerate(blocks, 3):
        for n, kind in itertools.product(range(3), range(2)):
            renamed[f"{place}.branch.{2 * n}.{kind}"] = f"{block}.{('conv', 'bn')[kind]}{n + 1}"
            renamed[f"{place}.shortcut.{kind}"] = f"{block}.downsample.{kind}"
    parts = ((*key.rsplit(".", 1), array) for key, array in module.state_dict().items())
    save_file({f"{renamed[layer]}.{name}": array.numpy() for layer, name, array in parts}, "own.safetensors")

    path, images = resnet_model.write("own.safetensors", 224), WORKLOADS["resnet50"].images(1)
    (got,) = onnxruntime.InferenceSession(path).run(None, {"image": images.numpy()})
    np.testing.assert_allclose(got, module(images).softmax(1), rtol=1e-3, atol=1e-9)
    assert "go by their numbers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [("resnet18", "cannot download"), ("resnet19", "cannot read"), (__file__, "cannot read"), ("other", "no ResNet")],
    ids=["unreachable", "missing", "damaged", "another network"],
)
def test_weights_that_cannot_be_had_get_a_message(resnet_model, source, message):
    save_file({"embedding": np.ones(3)}, "other")
    with pytest.raises(SystemExit, match=message):
        resnet_model.write(source, 224)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_samples_of_a_page_run(page, tmp_path):
    """A block right under a sample is what that prints, with `// ...` for lines left out."""
    samples = re.findall(r"```python\n(.*?)```\n(?:```\w+\n(.*?)```)?", page.read_text(), re.DOTALL)
    done = run("-c", "\nprint(end='\\f')\n".join(code for code, _ in samples), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for (_, shown), printed in zip(samples, done.stdout.split("\f"), strict=True):
        if len(parts := shown.split("  // ...\n")) > 1:
            assert re.search(".*".join(map(re.escape, parts)), printed, re.DOTALL), printed
        elif shown:
            assert printed.rstrip() == shown.rstrip()


def test_every_directive_is_shown_before_and_after():
    page = (ROOT / "docs/directives.md").read_text()
    assert [name for name in DIRECTIVES if f".{name}(" not in page] == []


def test_every_link_in_the_manual_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], page.name
