"""A Param stands for its value in all of `jax.lax`, `jax.nn` and `jax.scipy`, and in stock layers.

`make test` compares the values of a sample of the functions with those on arrays, each for one kind of Param, and the
gradients of the cheaper ones. `make test-long` compares both for every function and every kind.
"""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ALL_KINDS, IS_LONG, close, cycled, make
from jax.example_libraries import stax
from operand_examples import STACK, TAKE_PYTREES, calls

import hijax_params as hp

CALLS = calls()
RULED = {"hook": hp.hooks.scale(-2), "constraint": hp.constraints.custom(jnp.sinh, jnp.arcsinh)}
VARIANTS = list(itertools.product(["ruled", "masked"], ALL_KINDS))


SLICING = {"lax.associative_scan", "lax.map", "lax.scan", "lax.pswapaxes", "lax.all_to_all", "lax.psum_scatter"}
SAMPLE = [name for i, name in enumerate(CALLS) if IS_LONG or i % 8 == 0 or name in SLICING | TAKE_PYTREES]


def is_floats(x):
    return isinstance(x, np.ndarray) and x.dtype in (np.float32, np.complex64)


def mask_for(x):
    return np.array([True, False]) if x.shape == STACK.shape else np.arange(x.size).reshape(x.shape) != 1


def arrays_in(result):
    return [jnp.asarray(x) for x in jax.tree.leaves(result, is_leaf=hp.is_param)]


def total(result):
    """One number that depends on each entry of `result` differently."""
    return sum(jnp.sum(jnp.sin(1.0 + jnp.arange(x.size)) * jnp.abs(x).ravel()) for x in arrays_in(result))


def with_gradient(function):
    """The results, and then the gradient of a sum in which each of their real entries has a weight of its own."""

    def both(arrays):
        results, vjp = jax.vjp(function, arrays)
        weights = [np.sin(1 + np.arange(x.size)).reshape(x.shape) for x in results]
        dtypes = [x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else None for x in results]
        pairs = zip(weights, dtypes, strict=True)
        return results, vjp([np.zeros(w.shape, jax.dtypes.float0) if d is None else w.astype(d) for w, d in pairs])

    return both


def check(function, tree, rules, kind, *, differentiate=True):
    """Compare `function(tree)` on Params and on plain arrays. The Params are made inside, so that Refs can be too."""
    leaves, treedef = jax.tree.flatten(tree)
    arrays = [x for x in leaves if is_floats(x)]
    options = RULED if rules == "ruled" else {}

    def on(values):
        given = iter(values)
        return arrays_in(function(treedef.unflatten([next(given) if is_floats(x) else x for x in leaves])))

    def on_params(values):
        return on([make(x, kind, mask=mask_for(x), **options) for x in values])

    ways = [jax.jit(with_gradient(f) if differentiate else f) for f in (on_params, on)]
    try:
        ways[1].trace(arrays)
    except (NotImplementedError, TypeError, ValueError):  # JAX has no derivative for it
        differentiate, ways = False, [jax.jit(on_params), on]
    # The arrays are constants of this program, so XLA works the answer out and has little code to generate.
    got, expected = jax.device_get(jax.jit(lambda: [jax.tree.leaves(way(arrays)) for way in ways])())
    count = len(expected) - differentiate * len(arrays)
    for ours, theirs in zip(got[:count], expected[:count], strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(np.asarray(ours, complex), np.asarray(theirs, complex), 1e-3, 1e-4)
    for ours, theirs in zip(got[count:], expected[count:], strict=True):
        close(ours, np.where(mask_for(ours), theirs, 0) * (-2 if options else 1), 1e-2)
    return expected[:count]


def called(name, arguments):
    function, _, keywords = CALLS[name]
    if not any(argument == "batch" for argument in arguments if isinstance(argument, str)):
        return function(*arguments, **keywords)
    return jax.vmap(lambda _: arrays_in(function(*arguments)), axis_name="batch")(jnp.zeros(1))


def test_no_function_of_lax_refuses_a_param():
    """Each binds its primitive in its own way, so a sample would miss one that does not convert its operands."""
    for name in CALLS.keys() - TAKE_PYTREES - {"lax.linalg.qdwh"}:  # qdwh is slow to trace, and is written in jnp
        if name.startswith("lax."):
            params = jax.tree.map(lambda x: hp.Param(x) if is_floats(x) else x, CALLS[name][1])
            assert jax.eval_shape(lambda name=name, params=params: arrays_in(called(name, params))), name


@pytest.mark.parametrize(("name", "variant"), cycled(SAMPLE, VARIANTS))
def test_a_function_of_jax_takes_a_param_for_an_array(name, variant):
    (rules, kind), (function, arguments, _), call = variant, CALLS[name], functools.partial(called, name)
    if name in TAKE_PYTREES:
        with pytest.raises((TypeError, ValueError), match="tree structure|must match|cannot differentiate"):
            check(call, arguments, rules, kind)
    elif (name, kind) == ("lax.associative_scan", "dynamic"):  # docs/trees.md has that limit
        with pytest.raises(ValueError, match="Too few leaves"):
            check(call, arguments, rules, kind)
    else:
        kind = "array" if name in SLICING and kind in ("compact", "ref") else kind  # docs/storage.md has that limit
        is_special = name.startswith(("scipy.special", "scipy.stats"))
        is_custom = isinstance(function, jax.custom_jvp | jax.custom_vjp)
        results = check(
            call, arguments, rules, kind, differentiate=IS_LONG or is_custom or name.startswith(("lax", "nn"))
        )
        # Outside its domain a function gives NaN, an infinity or zero, whatever it makes of a Param.
        assert not is_special or any(len(np.unique(x[np.isfinite(x)])) > min(1, x.size - 1) for x in results)


KEY = jax.random.key(0, impl="unsafe_rbg")  # the default generator is slow to compile, for each shape of weight
X = np.linspace(-1, 1, 16, dtype="f4").reshape(2, 2, 2, 2)
LAYERS = {
    "Linear": lambda: (eqx.nn.Linear(2, 3, key=KEY), X[0, 0, 0]),
    "MLP": lambda: (eqx.nn.MLP(2, 2, 3, 1, key=KEY), X[0, 0, 0]),
    "Conv1d": lambda: (eqx.nn.Conv1d(2, 2, 2, key=KEY), X[0, 0]),
    "Conv2d": lambda: (eqx.nn.Conv2d(2, 2, 2, padding=1, key=KEY), X[0]),
    "Conv3d": lambda: (eqx.nn.Conv3d(2, 2, 2, key=KEY), X),
    "ConvTranspose2d": lambda: (eqx.nn.ConvTranspose2d(2, 2, 2, key=KEY), X[0]),
    "Embedding": lambda: (eqx.nn.Embedding(3, 2, key=KEY), 1),
    "LayerNorm": lambda: (eqx.nn.LayerNorm((2, 2)), X[0, 0]),
    "RMSNorm": lambda: (eqx.nn.RMSNorm((2, 2)), X[0, 0]),
    "GroupNorm": lambda: (eqx.nn.GroupNorm(1, 2), X[0]),
    "PReLU": lambda: (eqx.nn.PReLU(jnp.array([0.2, 0.3])), X[0]),
    "GRUCell": lambda: (eqx.nn.GRUCell(2, 2, key=KEY), *X[0, 0]),
    "LSTMCell": lambda: (eqx.nn.LSTMCell(2, 2, key=KEY), X[0, 0, 0], tuple(X[1, 1])),
    "MultiheadAttention": lambda: (eqx.nn.MultiheadAttention(1, 2, key=KEY), X[0, 0], X[0, 1], X[1, 0]),
    "WeightNorm": lambda: (eqx.nn.WeightNorm(eqx.nn.Linear(2, 3, key=KEY)), X[0, 0, 0]),
    "BatchNorm": lambda: _stateful(eqx.nn.BatchNorm, 2, "batch", mode="batch"),
    "SpectralNorm": lambda: _stateful(eqx.nn.SpectralNorm, eqx.nn.Linear(2, 2, key=KEY), "weight", key=KEY),
    "stax": lambda: _stax(stax.Conv(2, (2, 2)), stax.BatchNorm(), stax.Relu, stax.Flatten, stax.Dense(2)),
}


def _stateful(layer_type, *args, **options):
    layer, state = eqx.nn.make_with_state(layer_type)(*args, **options)

    def apply(layer, xs):
        return jax.vmap(lambda x: layer(x, jax.tree.map(jnp.copy, state))[0], axis_name="batch")(xs)

    return jax.tree_util.Partial(apply, layer), X[0, 0]


def _stax(*layers):
    init, apply = stax.serial(*layers)
    return jax.tree_util.Partial(apply, init(KEY, X.shape)[1]), X


@pytest.mark.parametrize(("name", "variant"), cycled(LAYERS, VARIANTS))
def test_a_stock_layer_takes_params_for_its_weights(name, variant):
    rules, kind = variant
    layer, *inputs = LAYERS[name]()
    layer = jax.tree.map(lambda x: np.asarray(x) if eqx.is_inexact_array(x) else x, layer)
    # These two map over their weights, but compact storage, hooks and constraints need a static mask whole.
    needs_whole_mask = kind == "compact" or (rules == "ruled" and kind in ("array", "hijax"))
    if name in ("BatchNorm", "WeightNorm") and needs_whole_mask:
        with pytest.raises(ValueError, match="inconsistent sizes" if kind == "compact" else "dynamic_mask=True"):
            check(lambda layer: layer(*inputs), layer, rules, kind)
        kind = "dynamic"
    check(lambda layer: layer(*inputs), layer, rules, kind)


@pytest.mark.parametrize("name", ["BatchNorm", "SpectralNorm"])
def test_a_frozen_layer_that_maps_over_its_weights_or_replaces_them(name):
    layer, x = LAYERS[name]()
    grads, dx = eqx.filter_jit(eqx.filter_grad(lambda pair: total(pair[0](pair[1]))))((hp.freeze(layer), x))
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))
    close(dx, jax.jit(jax.grad(lambda x: total(layer(x))))(x), 1e-3)


@pytest.mark.parametrize(("rules", "kind"), VARIANTS)
def test_tree_at_replaces_a_param_and_keeps_the_others(rules, kind):
    mask = np.array([True, False])
    tree = [make(X[0, 0, 0], kind, mask=mask, **(RULED if rules == "ruled" else {})) for _ in range(2)]
    replaced, kept = eqx.tree_at(lambda tree: tree[0], tree, 2.0)
    assert replaced == 2.0 and (kept.mask == mask).all()
    close(kept.value, X[0, 0, 0])


def test_a_frozen_convolution_runs_and_passes_gradients_on(run):
    layer, x = LAYERS["Conv2d"]()
    grads, dx = run(jax.grad(lambda layer, x: layer(x).sum(), (0, 1)))(hp.freeze(layer, "weight"), x)
    expected, expected_dx = jax.jit(jax.grad(lambda layer, x: layer(x).sum(), (0, 1)))(layer, x)
    assert not grads.weight.raw.any()
    close(grads.bias, expected.bias)
    close(dx, expected_dx)
