"""The shape of the code: what it imports, and in which direction."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hijax_params as hp

PACKAGE = Path(hp.__file__).parent
SOURCES = {source.relative_to(PACKAGE).as_posix(): source.read_text("utf-8") for source in PACKAGE.rglob("*.py")}

# A module may import from its own layer and from those before it.
LAYERS = [
    {"_jax", "_extras"},
    {"_rules", "constraints", "hooks"},
    {"_storage"},
    {"_param"},
    {"_trees"},
    {"_implicit", "_optimizer", "derived", "pruning"},
    {"_files", "_specialize"},
    {"_adapters"},
    {"__init__", "pickles", "haiku", "linen", "nnx", "testing"},
]
LAYER_OF = {name: i for i, names in enumerate(LAYERS) for name in names}


def test_imports_point_one_way():
    backwards = []
    for path, text in SOURCES.items():
        parts = path.removesuffix(".py").split("/")
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
                backwards += [(path, name) for name in names if LAYER_OF[name] > LAYER_OF[parts[0]]]
    assert backwards == []


def module_name(path):
    return ".".join(["hijax_params", *path.removesuffix(".py").split("/")]).removesuffix(".__init__")


def imported_by(path):
    """The package's modules that a file imports anywhere: in functions and for type checking too."""
    modules, package = set(map(module_name, SOURCES)), ["hijax_params", *path.split("/")[:-1]]
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.Import):
            yield from modules & {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            source = ".".join(filter(None, [*start, node.module]))
            names = (f"{source}.{alias.name}" for alias in node.names)
            yield from modules & {name if name in modules else source for name in names}


def test_imports_form_no_circle():
    graph = {module_name(path): set(imported_by(path)) for path in SOURCES}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # its CycleError lists the circle
    assert order.index("hijax_params._param") < order.index("hijax_params")


def test_the_top_level_shows_the_layers():
    assert len([path for path in SOURCES if "/" not in path]) <= 8


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"jax\._src|jax(lib)?\.(__version|version)|\)\.mat\b", ("_jax/",)),
        (r"_getframe|currentframe|inspect\.stack|\.f_back", ("_jax/callers.py",)),
        (r"\b(param|leaf|p|grad|like)\._(leaves|rules|storage|stored|source)\b", ("_param/",)),
        (r"primitive\.name (==|in)|debug_info", ()),
    ],
    ids=["JAX's private names", "the call stack", "a Param's private members", "recognition by name"],
)
def test_what_is_fragile_has_one_home(pattern, homes):
    assert [path for path, text in SOURCES.items() if re.search(pattern, text) and not path.startswith(homes)] == []


def test_importing_the_library_imports_no_framework():
    script = "import sys, hijax_params; print({'flax', 'haiku', 'hypothesis', 'torch'} & sys.modules.keys())"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "set()\n"
    )


def test_no_test_is_named_after_an_address(request):
    """The parallel workers of `make test` refuse to start unless they all find the same names."""
    assert [item.nodeid for item in request.session.items if " at 0x" in item.nodeid] == []
