"""The package's shape: imports run one way, and a wheel works on its own."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import schedconv as sc
from schedconv import library
from schedconv.runtime.cpu.compiler import why_no_compiler

ROOT = Path(__file__).parents[2]
ORDER = ["errors", "files", "cache", "progress", "ir", "lang", "library", "transforms", "lower", "codegen", "analysis"]
ORDER += ["search", "runtime", "tools", "__init__", "frontends", "ndimage", "signal", "nn", "onnx", "testing"]
ORDER += ["cli", "__main__"]


def imports(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*parts[: len(parts) - node.level]] if node.level else []
            yield from (base + (node.module.split(".") if node.module else []) + [a.name] for a in node.names)


def test_each_part_imports_only_from_those_before_it():
    for path in ROOT.glob("schedconv/**/*.py"):
        part = path.relative_to(ROOT / "schedconv").with_suffix("").parts[0]
        for top, *rest in imports(path):
            # The library is written as a user would write it, with `import schedconv as sc`.
            if top == "schedconv" and (rest or part != "library"):
                source = rest[0] if rest and rest[0] in ORDER else "__init__"
                assert ORDER.index(source) <= ORDER.index(part), f"{path} imports {source}"
            assert top != "cupy" or path.parent.name == "cuda", f"{path} imports CuPy"
            assert top != "hypothesis" or path.parent.name == "testing", f"{path} imports Hypothesis"


def test_each_step_of_lowering_imports_only_from_those_before_it():
    steps = {"nests": 1, "stages": 2, "passes": 3, "gpu": 4, "cpu": 4, "__init__": 5}  # the loose files come first
    for path in ROOT.glob("schedconv/lower/**/*.py"):
        own = steps.get(path.relative_to(ROOT / "schedconv/lower").with_suffix("").parts[0], 0)
        sources = [parts[2] for parts in imports(path) if parts[:2] == ["schedconv", "lower"]]
        assert [source for source in sources if steps.get(source, 0) > own] == [], path


def test_the_manual_mentions_every_public_name():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    methods = [name for kind in (sc.Schedule, sc.Kernel) for name in vars(kind) if not name.startswith("_")]
    assert [name for name in sc.__all__ if f"sc.{name}" not in manual] == []
    assert [name for name in library.__all__ if f"`{name}" not in manual and f".{name}" not in manual] == []
    assert [name for name in methods if f"`{name}" not in manual and f".{name}" not in manual] == []


def test_a_wheel_works_outside_the_checkout_with_no_cupy(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "schedconv", source / "schedconv", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    shutil.rmtree(source)
    assert (site / "schedconv/py.typed").exists() and (site / "schedconv/runtime/simulator/shim.h").exists()
    assert (site / "bin/schedconv").exists()
    program = f"""
import sys; sys.modules["cupy"] = sys.modules["hypothesis"] = None
import schedconv as sc
assert sc.__file__.startswith({str(site)!r})
f, (i,) = sc.Func("f"), sc.axes(i=3)
f[i] = i * i
print(sc.compile(f)())
print(sc.compile(f)())
assert "function blockView" in sc.compile(f).explore().html"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout == "[0 1 4]\n" * 2 and (why_no_compiler() or not done.stderr), done.stderr
    bare = "import sys; sys.modules['ziglang'] = None" + program
    environment |= {"PATH": "", "CC": ""}
    done = subprocess.run([sys.executable, "-c", bare], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "[0 1 4]\n" * 2, done.stderr
    assert done.stderr.count("run on the simulator") == 1
    assert "CuPy is not installed" in done.stderr and "there is no C compiler" in done.stderr
