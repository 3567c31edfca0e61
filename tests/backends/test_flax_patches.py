"""The docs list all that the backends wrap in Flax, and plain Flax code cannot see the wrappers."""

import inspect
import re
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hijax_params.linen
import hijax_params.nnx

PACKAGE = Path(hijax_params.__file__).parent


def patches():
    """By `owner.name`: the module or class in Flax, and the name under which it has a function of ours."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("flax.")]
    classes = {x for module in modules for x in vars(module).values() if inspect.isclass(x)}
    return {
        f"{owner.__name__.removeprefix('flax.nnx.')}.{name}": (owner, name)
        for owner in (*modules, *(x for x in classes if x.__module__.startswith("flax.")))
        for name, x in vars(owner).items()
        if inspect.isfunction(x) and Path(x.__code__.co_filename).is_relative_to(PACKAGE)
    }


def test_the_docs_list_each_patch():
    pages = ((PACKAGE.parent / "docs" / f"{name}.md").read_text("utf-8") for name in ("linen", "nnx"))
    tables = "".join(page.split("| in Flax |")[1].split("\n\n")[0] for page in pages)
    listed = {
        name for cell in re.findall(r"^\| (.*?) \|", tables, re.MULTILINE) for name in re.findall("`(.*?)`", cell)
    }
    assert listed == {*patches(), "Pytree._pytree__ties"}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        kernel_init = nn.with_partitioning(nn.initializers.ones, (None, None))
        return nn.BatchNorm(use_running_average=False)(nn.Dense(2, kernel_init=kernel_init)(x)), None


def linen_program(x):
    axes, names = {"params": 0, "batch_stats": 0}, {nn.PARTITION_NAME: None}
    stack = nn.scan(Block, variable_axes=axes, split_rngs={"params": True}, length=2, metadata_params=names)()
    variables = stack.init(jax.random.key(0), x, None)
    # JAX cannot flatten a dict whose keys do not sort, and linen does not ask it to.
    return stack.apply(variables | {"notes": {"table": {1: x, "one": x}}}, x, None, mutable="batch_stats")


def nnx_program(x):
    model, other = (nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    nnx.jit(lambda model: model(x))(other)
    nnx.update(model, nnx.state(other))
    return nnx.state(model)


def seen_by_a_user(program):
    jaxpr, shapes = jax.make_jaxpr(lambda x: program(x), return_shape=True)(np.ones((3, 2), "f4"))
    return re.sub("0x[0-9a-f]+", "", jaxpr.pretty_print(source_info=True)), jax.tree.structure(shapes)


@pytest.mark.parametrize("program", [linen_program, nnx_program])
def test_a_plain_program_has_the_same_equations_and_source_lines(program, monkeypatch):
    patched = seen_by_a_user(program)
    for owner, name in patches().values():
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    assert patched == seen_by_a_user(program)


def test_a_mistake_gets_flaxs_own_error():
    with pytest.raises(ValueError, match="Expected a subgraph for 'a'"):
        nnx.update({"a": {"w": nnx.Param(jnp.ones(2))}}, {"a": nnx.Param(jnp.ones(2))})
