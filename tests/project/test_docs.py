"""The code in the README, the docs and the docstrings runs. The blocks of one page are one script."""

import doctest
import importlib
import inspect
import pkgutil
import re
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hijax_params as hp

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("design/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MODULES = [
    module.name
    for module in pkgutil.walk_packages(hp.__path__, "hijax_params.")
    if ">>>" in Path(importlib.util.find_spec(module.name).origin).read_text(encoding="utf-8")
]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=name_of)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, script = page.read_text("utf-8"), types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", script)  # dataclasses and pickle look their module up
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback has the page's line numbers
        exec(compile(padding + block[1], str(page), "exec"), vars(script))
    assert any(name in vars(script) for name in ("hp", "hijax_params")), "a page's script imports the library"


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"hp": hp, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    result = doctest.testmod(importlib.import_module(name), extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+|[^)#\s]+/)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_files_that_the_pages_name_exist():
    folders = ("hijax_params", "tests", "examples", "benchmarks", "docs")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {name for page in PAGES for name in re.findall(r"`([\w/]+\.py)`", page.read_text("utf-8"))}
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.parametrize(
    "name", ["", *(f".{x}" for x in ("derived", "hooks", "constraints", "pruning", "nnx", "linen", "haiku", "testing"))]
)
def test_the_reference_has_every_public_module_and_each_name_a_docstring(name):
    assert f"::: hijax_params{name}\n" in (ROOT / "docs" / "reference.md").read_text("utf-8")
    module = importlib.import_module(f"hijax_params{name}")
    public = [getattr(module, key) for key in module.__all__]
    assert [x for x in public if (inspect.isfunction(x) or inspect.isclass(x)) and not x.__doc__] == []
