"""What the tests of `specialize` share. The reference is always the same function on `hp.unwrap` of its arguments."""

import contextlib
import dataclasses
import io
import re

import jax
import numpy as np

import hijax_params as hp

KEY = jax.random.key(0)


def normal(*shape, seed=0, dtype=np.float32):
    return jax.device_put((np.random.default_rng([seed, *shape]).normal(size=shape) / 2).astype(dtype))


def adapted(tree, where=None, rank=2, **options):
    """With factors that are both nonzero, so that each has a gradient. Nothing is compiled for them."""

    def name(keys):
        return next((key.key for key in keys[::-1] if hasattr(key, "key")), None)

    def filled(keys, x):
        if name(keys) in ("a", "b"):
            return normal(*x.shape, dtype=x.dtype)
        return 2 + normal(*x.shape, dtype=x.dtype) if name(keys) == "length" else next(others)

    shapes = hp.lora(jax.eval_shape(lambda: tree), where, rank=rank, key=KEY, alpha=3, **options)
    others = (leaf for keys, leaf in jax.tree.leaves_with_path(tree) if name(keys) not in ("a", "b", "length"))
    return jax.tree.map_with_path(filled, shapes)


def quantized(weight, block=4, dtype=np.int8):
    """Random codes and scales, of about the size of `weight`. Nothing is compiled for them."""
    shapes = jax.eval_shape(lambda weight: hp.quantize(weight, None, block=block, dtype=dtype), weight)

    def filled(keys, x):
        rng = np.random.default_rng(x.shape)
        if keys[0].key == "scales":
            return (rng.uniform(1, 2, x.shape) * np.std(weight)).astype(x.dtype)
        if x.dtype.name == shapes.fn.code_dtype:
            return rng.uniform(-1, 1, x.shape).astype(x.dtype)
        return rng.choice(np.r_[:128, 129:256], x.shape).astype(np.uint8).view(x.dtype)  # 128 is NaN

    return jax.device_put(jax.tree.map_with_path(filled, shapes))


def compact(value, chosen, axis=0, **options):
    mask = np.isin(np.arange(value.shape[axis]), chosen)
    mask = np.expand_dims(mask, [other for other in range(value.ndim) if other != axis])
    return jax.jit(lambda value: hp.Param(value, mask=mask, storage="compact", **options))(value)


@dataclasses.dataclass(frozen=True)
class Scaled:
    """A user's own structure: a gain for each column."""

    stacked: int = 0

    def __call__(self, gain, weight):
        return weight * gain[..., None, :]

    def take(self, index, gain, weight):
        return weight[index] * gain if weight.ndim == 2 else None

    def matmul(self, x, gain, weight):
        return weight @ (x.T * gain).T

    def rmatmul(self, x, gain, weight):
        return (x @ weight) * gain


def unwrapping(fn):
    return lambda *args: fn(*map(hp.unwrap, args))


def assert_trees_close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = (np.asarray(each).astype(np.complex128) for each in (x, y))
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.nan_to_num(np.abs(y)).max(initial=1))


def assert_same_meaning(loss, *args, tolerance=1e-4):
    """The value, and the gradient with respect to the first argument."""
    both = jax.jit(lambda *args: [jax.value_and_grad(wrap(loss))(*args) for wrap in (hp.specialize, unwrapping)])
    assert_trees_close(*both(*args), tolerance)


def explanation(fn, *args):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        hp.specialize(fn).explain(*args)
    return printed.getvalue()


def assert_cheap(loss, *args, tolerance=1e-4):
    text = explanation(loss, *args)
    assert "cheap in" in text and "DENSE" not in text, text
    assert_same_meaning(loss, *args, tolerance=tolerance)


def compiled_gradient(loss, params, *args):
    """Only the gradients that an optimizer would use are results, as the others are dense zeros."""

    def gradient(params, *args):
        trained = hp.partition(jax.grad(loss)(params, *args))[0]
        return [jax.tree.leaves(param)[0] for param in jax.tree.leaves(trained, is_leaf=hp.is_param)]

    return jax.jit(gradient).lower(params, *args).compile()


def results_of(program, *operations):
    """The shapes that these operations of a compiled program give."""
    found = re.findall(rf"= \(?\w+\[([\d,]*)\][^=]*? (?:{'|'.join(operations)})\(", program.as_text())
    return [tuple(map(int, filter(None, shape.split(",")))) for shape in found]


def equations_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in hp._jax.equations.inner_jaxprs(equation):
            yield from equations_in(inner)


def kept_for_backward(loss, params, *args):
    """The types of the arrays that are computed, and then kept from the forward pass for the backward pass."""
    jaxpr = jax.make_jaxpr(lambda params, *args: jax.vjp(lambda p: loss(p, *args), params)[1])(params, *args).jaxpr
    same = {id(var) for var in jaxpr.invars}
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("hold", "stop_gradient") and id(equation.invars[0]) in same:
            same.add(id(equation.outvars[0]))
    return [var.aval for var in jaxpr.outvars if id(var) not in same]
