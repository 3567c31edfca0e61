"""A Param stands for its value in all of `jax.lax`, `jax.nn` and `jax.scipy`, and in stock layers.

Each function meets one kind of Param, in turn, and gives the values that it gives on arrays. The gradients are compared
too where the function could treat a Param in a way of its own, and for a sample of the others. Under `make test-long`
each function meets every kind, and is differentiated.
"""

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


@pytest.mark.parametrize(("name", "variant"), cycled(CALLS, VARIANTS))
def test_a_function_of_jax_takes_a_param_for_an_array(name, variant):
    rules, kind = variant
    function, arguments, keywords = CALLS[name]

    def call(arguments):
        if not any(argument == "batch" for argument in arguments if isinstance(argument, str)):
            return function(*arguments, **keywords)
        return jax.vmap(lambda _: arrays_in(function(*arguments)), axis_name="batch")(jnp.zeros(1))

    if name in TAKE_PYTREES:
        with pytest.raises((TypeError, ValueError), match="tree structure|must match|cannot differentiate"):
            check(call, arguments, rules, kind)
    else:
        kind = "array" if name in SLICING and kind in ("compact", "ref") else kind  # docs/storage.md has that limit
        is_special = name.startswith(("scipy.special", "scipy.stats"))
        is_unusual = isinstance(function, jax.custom_jvp | jax.custom_vjp) or name in SLICING or name.startswith("nn.")
        is_sampled = not is_special and list(CALLS).index(name) % 7 == 0
        results = check(call, arguments, rules, kind, differentiate=IS_LONG or is_unusual or is_sampled)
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
    if name == "BatchNorm" and kind not in ("dynamic", "ref"):  # it maps over its weights, which slices their masks
        with pytest.raises(ValueError, match="dynamic_mask=True"):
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
