"""The annotations say something, and a user's type checker hears it."""

import ast
import re
from pathlib import Path

import pytest
from mypy import api

import hijax_params as hp

PACKAGE = Path(hp.__file__).parent

# Each line that must be refused ends in the code of its error.
USER = """
import dataclasses
from typing import assert_type

import jax

import hijax_params as hp


@dataclasses.dataclass
class Model:
    w: jax.Array


def use(model: Model, p: hp.Param) -> None:
    assert_type(hp.freeze(model), Model)
    assert_type(hp.wrap(hp.unfreeze(model, "w"), storage="hijax"), Model)
    assert_type(hp.ravel(model)[1](model.w), Model)
    assert_type(hp.pruning.apply(model, hp.pruning.magnitude(model, 0.5)), Model)
    assert_type((2 * p + p.T).sum() + p.mean() + p[0], jax.Array)
    p.frozen = True
    hp.freeze(model).weight  # attr-defined
    hp.wrap(model, frozn=True)  # call-arg
    hp.wrap(model, storage="disk")  # arg-type
    hp.Param(1.0, frozen="yes")  # arg-type
    p.replace(freeze=True)  # call-arg
    p.froozen = True  # attr-defined
    p.valeu  # attr-defined
"""


@pytest.mark.example
def test_a_type_checker_keeps_the_models_type_and_catches_slips(tmp_path, monkeypatch):
    (tmp_path / "user.py").write_text(USER)
    monkeypatch.setenv("MYPYPATH", str(PACKAGE.parent))
    options = ["--config-file=", "--follow-imports=silent", f"--cache-dir={PACKAGE.parent / '.mypy_cache' / 'user'}"]
    report = api.run([*options, str(tmp_path / "user.py")])[0]
    found = {int(line): code for line, code in re.findall(r"user\.py:(\d+): error: .*\[([\w-]+)\]$", report, re.M)}
    expected = {n: line.split("# ")[1] for n, line in enumerate(USER.split("\n"), 1) if "# " in line}
    assert found == expected, report


def test_few_annotations_are_any():
    nodes = [node for source in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(source.read_text("utf-8")))]
    assignments = (node for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.value) == "Any")
    names = {"Any", *(ast.unparse(node.targets[0]) for node in assignments)}
    annotations = [x for node in nodes if (x := getattr(node, "annotation", None) or getattr(node, "returns", None))]
    vague = [x for x in annotations if names & set(ast.unparse(x).split(" | "))]
    assert len(vague) <= 0.15 * len(annotations)
