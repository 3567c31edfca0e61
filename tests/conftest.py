"""Settings for all tests: eight CPU devices, quick compilation, and seeded Hypothesis profiles."""

import gc
import os
from importlib.metadata import version
from pathlib import Path

# Most of the suite's time goes to compiling tiny programs, which LLVM need not optimize.
# A worker inherits the flags, and must not repeat them: they are part of the keys of the cache below.
os.environ["XLA_FLAGS"] = " ".join(
    dict.fromkeys(
        [
            "--xla_backend_optimization_level=0",
            *(["--xla_cpu_use_fusion_emitters=false"] if version("jaxlib").startswith("0.10.") else []),
            *os.environ.get("XLA_FLAGS", "").split(),
        ]
    )
)
os.environ.setdefault("MPLBACKEND", "Agg")

# A program is compiled once for all workers and later runs. Its key is its text, so a change of the library shows.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".cache" / "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES", "-1")

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


class _PytreeTypes:
    def __contains__(self, kind):
        return jax.tree_util.is_tree_node(kind)


# Flax 0.12.12 imports this private name, which jax 0.12.2 has removed. The `flax` extra avoids that pair. CI runs the
# newest JAX all the same, and with the name back it can test the NNX backend there too.
vars(jax._src.tree_util).setdefault("_registry", _PytreeTypes())

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, **_COMMON)
hypothesis.settings.register_profile("long", max_examples=500, derandomize=False, print_blob=True, **_COMMON)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True, scope="module")
def short_garbage_collections():
    """JAX's caches only grow. Walking them again in each collection would take a good part of the suite's time."""
    gc.freeze()


@pytest.fixture(params=[lambda f: f, jax.jit], ids=["eager", "jit"])
def run(request):
    """Runs a function as it is, and under jit."""
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
