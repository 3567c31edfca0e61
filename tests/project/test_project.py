"""The shape of the code: what it imports, and in which direction."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import hijax_params as hp

PACKAGE = Path(hp.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))

# A module may import from its own layer and from those before it. Modules not named here are in `FEATURES`.
LAYERS = [
    {"_compat", "_dtypes", "_extras", "_paths"},
    {"_builtin", "_hold", "_masks", "_rules", "_sharding", "_slicing", "constraints", "hooks"},
    {"_arraylike", "_hiprim", "_hitype", "_hooked", "_options", "_param", "_repr", "_storage"},
    {"_frameworks", "_ravel", "_sharing", "_sites", "_summary", "_tree"},
    FEATURES := set(),
    {"__init__", "haiku", "linen", "nnx", "testing"},
]


def layer(name):
    return next((i for i, names in enumerate(LAYERS) if name in names), LAYERS.index(FEATURES))


def test_imports_point_one_way():
    backwards = []
    for source in SOURCES:
        parts = source.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(source.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
                backwards += [(parts, name) for name in names if layer(name) > layer(parts[0])]
    assert backwards == []


def test_one_file_knows_jax_internals_and_versions():
    private = re.compile(r"jax\._src|jax(lib)?\.(__version|version)|primitive\.name (==|in)|\)\.mat\b")
    assert [source.name for source in SOURCES if private.search(source.read_text("utf-8"))] == ["_compat.py"]


def test_importing_the_library_imports_no_framework():
    script = "import sys, hijax_params; print({'flax', 'haiku', 'hypothesis', 'torch'} & sys.modules.keys())"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "set()\n"
    )


def test_no_test_is_named_after_an_address(request):
    """The parallel workers of `make test` refuse to start unless they all find the same names."""
    assert [item.nodeid for item in request.session.items if " at 0x" in item.nodeid] == []
