"""Drawn programs on drawn structures have the values and derivatives of the unspecialized function."""

import functools
import math

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import specialize_helpers as tools
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from specialize_helpers import normal

import hijax_params as hp

MESH = jax.make_mesh((2,), ("x",), (AxisType.Auto,))


class Draw:
    """A program is a function from a weight and a scalar to a scalar. It draws as it is traced, from its own seed."""

    def __init__(self, seed, depth, way, is_mapped=False):
        self.rng, self.depth, self.way, self.is_mapped = np.random.default_rng(seed), depth, way, is_mapped

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def axis(self, w):
        return int(self.rng.integers(w.ndim))

    def array(self, x, *shape):
        return jnp.sin(x + self.rng.normal(size=shape).astype(np.float32))

    def scalar(self, y):
        return jnp.mean(jnp.sin(y) * self.rng.normal(size=y.shape).astype(np.float32))

    def inner(self, is_mapped=False):
        seed = self.rng.integers(2**32)
        return lambda w, x: Draw(seed, self.depth - 1, self.way, self.is_mapped or is_mapped).program(w, x)

    def program(self, w, x):
        for _ in range(self.rng.integers(3)):
            w = self.pick(*MOVES)(self, w, x) if w.ndim else w
        return self.pick(*(BODIES if self.depth else USES))(self, w, x) if w.ndim else w * x

    def transposed(self, w, x):
        return w.transpose(self.rng.permutation(w.ndim))

    def reshaped(self, w, x):
        at = self.axis(w)
        middles = [(-1,), (1, w.shape[at], -1), (2, -1) if w.shape[at] % 2 == 0 else (-1, 1)]
        return w.reshape(*w.shape[:at], *self.pick(*middles), *w.shape[at + self.pick(1, 2) :])

    def sliced(self, w, x):
        at = self.axis(w)
        start = int(self.rng.integers(w.shape[at]))
        index = self.pick(slice(start, None), slice(start + 1), slice(None, None, 2), start, jnp.asarray(start))
        return w[(*[slice(None)] * at, index)]

    def split(self, w, x):
        at = self.axis(w)
        return self.pick(*self.pick(jnp.unstack(w, axis=at), jnp.array_split(w, min(2, w.shape[at]), at)))

    def constrained(self, w, x):
        spec = P(*[None] * self.axis(w), "x")
        return w if self.is_mapped else jax.lax.with_sharding_constraint(w, NamedSharding(MESH, spec))

    def scaled(self, w, x):
        sizes = [size if axis in (self.axis(w), self.axis(w)) else 1 for axis, size in enumerate(w.shape)]
        factor = self.pick(0.7, 2 + jnp.sin(x), 2 + self.array(x, *sizes))
        return self.pick(jnp.multiply, jnp.divide, lambda w, factor: factor * -w)(w, factor)

    def ragged(self, w, x):
        if w.ndim != 3 or self.is_mapped or self.way not in RAGGED_WAYS:
            return self.product(w, x)
        group, summed, _ = self.rng.permutation(3).tolist()
        sizes = self.rng.multinomial(self.pick(5, 4), np.full(w.shape[group], 1 / w.shape[group])).astype(np.int32)
        numbers = jax.lax.RaggedDotDimensionNumbers((([1], [summed]), ([], [])), [0], [group])
        return self.scalar(jax.lax.ragged_dot_general(self.array(x, 5, w.shape[summed]), w, sizes, numbers))

    def product(self, w, x):
        axes, summed, batch = self.rng.permutation(w.ndim).tolist(), self.pick(0, 1, 1, 1, 2), self.pick(0, 0, 1)
        shared = axes[: summed + batch]
        order = self.rng.permutation(len(shared) + 1).tolist()
        other = self.array(x, *([*(w.shape[i] for i in shared), 3][i] for i in order))
        sides = [(w, shared), (other, [order.index(i) for i in range(len(shared))])][:: self.pick(1, -1)]
        numbers = [axes[:summed] for _, axes in sides], [axes[summed:] for _, axes in sides]
        return self.scalar(jax.lax.dot_general(sides[0][0], sides[1][0], numbers))

    def lookup(self, w, x):
        at = self.axis(w)
        ids = self.rng.integers(-w.shape[at], w.shape[at] + 2, self.pick((5,), (2, 3)))
        ways = [
            lambda: jnp.take(w, ids, at, fill_value=0.5),
            lambda: jnp.take(w, ids, at, mode="clip"),
            lambda: w[(*[slice(None)] * at, ids % w.shape[at])],
            lambda: jax.vmap(lambda i: jax.lax.dynamic_index_in_dim(w, i, at), out_axes=-1)(ids.ravel()),
        ]
        return self.scalar(self.pick(*ways)() * x)

    def convolution(self, w, x):
        if w.ndim < 3:
            return self.product(w, x)
        order = self.pick(tuple(range(w.ndim)), (w.ndim - 1, w.ndim - 2, *range(w.ndim - 2)))
        numbers = jax.lax.ConvDimensionNumbers(tuple(range(w.ndim)), order, tuple(range(w.ndim)))
        images = self.array(x, 2, w.shape[order[1]], *[4] * (w.ndim - 2))
        return self.scalar(jax.lax.conv_general_dilated(images, w, [2] * (w.ndim - 2), "SAME", None, None, numbers))

    def without_rule(self, w, x):
        return self.scalar(w * x) + self.product(w, x)

    def called(self, w, x):
        return self.pick(jax.jit, jax.checkpoint)(self.inner())(w, x)

    def branched(self, w, x):
        return jax.lax.cond(x > 0, self.inner(), self.inner(), w, x)

    def scanned(self, w, x):
        layer, is_shared = self.inner(), self.pick(False, False, True)

        def body(x, weight):
            return jnp.tanh(x + layer(w if is_shared else weight, x)), x

        x, outputs = jax.lax.scan(
            body, x + 0 * w.ravel()[0] if self.is_mapped else x, w, reverse=self.pick(True, False)
        )
        return x + self.scalar(outputs)

    def looped(self, w, x):
        if self.way != "forward" or self.is_mapped:  # JAX has no reverse mode for it
            return self.scanned(w, x)
        step, test = self.inner(), self.inner()

        def goes_on(carry):
            return (carry[0] < 2) & (test(w, carry[2]) < 100)

        return jax.lax.while_loop(goes_on, lambda c: (c[0] + 1, c[1], jnp.tanh(step(*c[1:]))), (0, w, x))[2]

    def mapped(self, w, x):
        if self.is_mapped:
            return self.called(w, x)
        at, inner = self.axis(w), self.inner(is_mapped=True)
        spec = P() if w.shape[at] % 2 else P(*[None] * at, "x")
        body = lambda w, x: inner(w, x[0])[None]  # noqa: E731
        options = {"in_specs": (spec, P("x")), "out_specs": P("x"), "check_vma": self.pick(True, False)}
        return self.scalar(jax.shard_map(body, mesh=MESH, **options)(w, self.array(x, 2)))

    def weight(self):
        shape = tuple(self.pick(2, 3, 4, 6) for _ in range(self.pick(2, 3, 3, 4)))
        value, at = normal(*shape), self.pick(0, 0, len(shape) - 1)
        chosen = self.rng.permutation(shape[at])[: self.rng.integers(1, shape[at])]
        rows = tools.compact(value, chosen, at, hook=self.pick(None, hp.hooks.scale(2.0)))
        bases = [
            lambda: rows,
            lambda: rows.replace(storage="array"),
            lambda: hp.Param(value, frozen=True),
            lambda: tools.quantized(value, self.pick(2, 4), self.pick(jnp.int8, "nf4", jnp.float8_e4m3fn)),
        ]
        weight, kind = self.pick(*bases)(), self.pick("itself", "adapted", "adapted", "own")
        if kind == "own":
            return hp.Derived(tools.Scaled(len(shape) - 2), gain=normal(*shape[:-2], shape[-1]), weight=weight)
        if kind == "adapted":
            stacked, is_dora = int(self.rng.integers(len(shape) - 1)), self.pick(False, False, True)
            in_axes = self.pick(tuple(range(stacked, len(shape) - 1)), stacked, -1)  # default axes would be refused
            weight = tools.adapted(weight, stacked=stacked, in_axes=in_axes, dora=is_dora)
            if stacked:
                weight = hp.freeze(weight, self.pick("a", ["a", "b"], ["a", "b"]), index=chosen % shape[0])
        return weight


MOVES = [Draw.transposed, Draw.reshaped, Draw.scaled] * 2 + [Draw.sliced, Draw.split, Draw.constrained]
USES = [Draw.product, Draw.lookup, Draw.ragged] * 2 + [Draw.product, Draw.convolution, Draw.without_rule]
BODIES = [Draw.called, Draw.called, Draw.scanned, Draw.looped, Draw.looped, Draw.branched, Draw.mapped]


def behind_custom_rule(loss, draw):
    """`loss`, with its scalar from a custom derivative that closes over a frozen weight or a function of it."""
    reading = draw.pick(lambda frozen: frozen, jnp.transpose)

    def whole(weights, x):
        frozen = reading(weights[1])
        total = jax.custom_vjp(lambda x: jnp.sum(x * frozen))
        total.defvjp(lambda x: (total(x), None), lambda _, cotangent: (2 * cotangent * frozen.sum(),))
        return loss(weights[0], total(x))

    return whole


def derivatives(loss, way, w, x):
    """The value and the gradient, and one further transform, so that a case compiles quickly."""

    def direction(leaf):
        return jnp.cos(jnp.arange(math.prod(leaf.shape))).reshape(leaf.shape).astype(leaf.dtype)

    tangents, gradient = jax.tree.map(direction, (w, x)), jax.value_and_grad(loss, (0, 1))
    if way == "forward":
        return jax.jvp(loss, (w, x), tangents)
    if way == "custom rule":
        return gradient(w, x)
    if way == "forward over reverse":
        return jax.jvp(gradient, (w, x), tangents)
    if way == "reverse over reverse":
        return gradient(w, x), jax.grad(lambda w, x: gradient(w, x)[1][1], (0, 1))(w, x)
    if way == "vmap over data":
        return jax.vmap(gradient, (None, 0))(w, jnp.stack([x, -x]))
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), w)
    return jax.value_and_grad(lambda stack: jax.vmap(loss, (0, None))(stack, x).prod())(stack)


RAGGED_WAYS = ["forward", "forward", "forward over reverse", "custom rule"]  # JAX has no others for `ragged_dot`
WAYS = [*RAGGED_WAYS, "reverse over reverse", "vmap over data", "vmap over weights"]


def check(seed):
    way = WAYS[seed % len(WAYS)]
    draw = Draw(seed, seed % 3 + 1, way)
    w, loss = draw.weight(), draw.inner()
    if way == "custom rule":
        frozen = draw.pick(tools.quantized, hp.freeze)(normal(2, 4))
        w, loss = (w, frozen), behind_custom_rule(loss, draw)
    plain, ours = (
        functools.partial(jit(derivatives, static_argnums=(0, 1)), wrap(loss), way)
        for jit, wrap in ((jax.jit, tools.unwrapping), (hp.jit, hp.specialize))
    )
    x = jnp.float32(0.3)
    try:
        expected = plain(w, x)
    except jax.errors.JaxRuntimeError as error:  # XLA refuses some sharding constraints at the end of a branch
        hypothesis.assume("Inconsistent conditional sharding" not in str(error))
        raise
    nudged = jax.tree.map(lambda a: a * (1 + 2.0**-23) if a.dtype == jnp.float32 else a, w)
    try:
        tools.assert_trees_close(plain(nudged, x), expected, 2e-5)
    except AssertionError:  # the last bit of a weight changes this program's result, so float32 cannot judge it
        hypothesis.reject()
    tools.assert_trees_close(ours(w, x), expected)


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 3, phases=[hypothesis.Phase.generate])
@hypothesis.given(st.integers(0, 2**32))
@hypothesis.example(136112152)  # DoRA on a compact stack
def test_specializing_changes_no_value_or_derivative(seed):
    check(seed)
