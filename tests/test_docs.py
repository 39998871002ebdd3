"""The docstrings, the manual's code and links, and the notebooks."""

import inspect
import re

import jax
import jax.numpy as jnp
import nbclient
import nbformat
import optax
import pytest

import adablock_optax as ab
from tests.family import OPTIONS
from tests.helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
NAMES = {"ab": ab, "jax": jax, "jnp": jnp, "optax": optax}


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: adablock_optax\.(\w+)", (ROOT / "docs" / "api.md").read_text("utf-8"), flags=re.M)
    assert sorted(listed) == sorted(ab.__all__)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_optimizers_docstring_stands_alone(name):
    text = inspect.getdoc(getattr(ab, name))
    explained = re.findall(r"^    (\w+): ", text.split("Args:")[1].split("Returns:")[0], flags=re.M)
    assert explained == list(inspect.signature(getattr(ab, name)).parameters)
    assert f"ab.{name}(" in text.split("Examples:")[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_resolve(page):
    text = page.read_text("utf-8")
    names = {} if page.name == "README.md" else NAMES | {"params": {"kernel": jnp.ones((32, 4)), "bias": jnp.ones(4)}}
    if page.name != "recipes.md":  # Those train, and have tests of their own.
        for code in re.findall(r"```python\n(.*?)```", text, flags=re.S):
            exec(code, names)
    assert [link for link in re.findall(r"\]\(([^)#]+)", text) if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.exhaustive
@pytest.mark.examples
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=180)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
