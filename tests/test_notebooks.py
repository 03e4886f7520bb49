"""The notebooks are stored with their results, and their first cell installs what they need."""

import ast
import importlib.metadata
import json
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return [
        cell | {"source": "".join(cell["source"])} for cell in cells if cell["cell_type"] == "code"
    ]


@every_notebook
def test_results_are_stored_and_small(path):
    cells = code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert path.stat().st_size < 400_000
    texts = [output.get("text") or output["data"]["text/plain"] for output in outputs]
    assert not re.search(r"(?<![\w.])/(home|opt|root|tmp|usr|work)/|site-packages", str(texts))


@every_notebook
def test_the_first_cell_names_every_import(path):
    first, *others = (cell["source"] for cell in code_cells(path))
    assert first.split("\n", 2)[2] == code_cells(NOTEBOOKS[0])[0]["source"].split("\n", 2)[2]
    nodes = [node for source in others for node in ast.walk(ast.parse(source))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    packages = {"sklearn": "scikit-learn", "skimage": "scikit-image"}
    given = {"IPython", "jax", "jaxmask", "numpy", "optax", "pydoc_data", *sys.stdlib_module_names}
    imported = {module.split(".")[0] for module in modules} - given
    needs = ast.literal_eval(re.search(r"NEEDS = (.*)", first)[1]).split()
    assert {packages.get(name, name.replace("_", "-")) for name in imported} <= set(needs)


def installed_by_first_cell(monkeypatch, source, present, in_colab=False):
    """What the cell gives pip, where `present` are the installed packages and their versions."""
    monkeypatch.setattr(
        importlib.metadata,
        "distributions",
        lambda: [types.SimpleNamespace(name=name, version=at) for name, at in present.items()],
    )
    if in_colab:
        upload = types.SimpleNamespace(upload=lambda: {"jaxmask-0.1.0-py3-none-any (1).whl": b"a"})
        monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(files=upload))
    cell = code_cells(NOTEBOOKS[0])[0]["source"].replace('SOURCE = ".."', f"SOURCE = {source!r}")
    names = {"input": lambda _: "typed.whl"}
    exec(re.sub(r"%pip install --quiet \{(.*)\}", r"asked = \1", cell), names)
    return names["asked"]


def test_what_the_first_cell_installs(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a b.whl").touch()
    new = {"jax": "0.11.0"}

    def asked(source, present, **options):
        return installed_by_first_cell(monkeypatch, source, present, **options)

    assert asked("..", new | {"jaxmask": "0.1.0"}) == "matplotlib scikit-learn jax==0.11.0"
    assert asked(str(ROOT), new).endswith(str(ROOT))
    assert asked("a b.whl", new).endswith("a b.whl'")
    assert asked("https://example.com/jaxmask.git", new).endswith(
        " git+https://example.com/jaxmask.git"
    )
    assert asked("git+ssh://example.com/jaxmask.git", {}).endswith(
        " git+ssh://example.com/jaxmask.git"
    )
    assert asked("git@example.com:a/jaxmask.git", new).endswith(
        " git+ssh://git@example.com/a/jaxmask.git"
    )
    assert "'jax[cuda12]>=0.10.2'" in asked(
        "a b.whl", {"jax": "0.7.2", "jax_cuda12_plugin": "0.7.2"}
    )
    assert not capsys.readouterr().out

    Path("pyproject.toml").touch()  # another project's
    assert asked(".", new).endswith("typed.whl")
    assert "pip wheel --no-deps ." in capsys.readouterr().out
    assert asked("..", new, in_colab=True).endswith("jaxmask-0.1.0-py3-none-any.whl")
    assert Path("jaxmask-0.1.0-py3-none-any.whl").read_bytes() == b"a"


def test_the_pruning_notebook_has_the_examples_model():
    model = (ROOT / "examples/minilm.py").read_text("utf-8").split("\n", 2)[2].strip()
    assert model in [cell["source"] for cell in code_cells(ROOT / "notebooks/10_pruning.ipynb")]
