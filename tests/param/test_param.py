"""Param as an object: construction, the array protocol, assignment, copies, and JAX's plumbing."""

import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ALL_KINDS, KINDS, F, T, close, equal, make

import hijax_params as hp

X = np.array([[1.0, -2.0], [3.0, 4.0]], np.float32)
Y = np.array([[2.0, 1.0], [3.0, 2.0]], np.float32)
MASK = np.array([[T, F], [T, T]])


@pytest.fixture(params=ALL_KINDS)
def kind(request):
    return request.param


BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "eq", "ne", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize("name", BINARY)
def test_operators_work_on_both_sides(name):
    op, p = getattr(operator, name), hp.Param(X, mask=MASK)
    for other in (Y, jnp.asarray(Y), hp.Param(Y)) + (() if name == "matmul" else (2.0, np.float32(2))):
        for function in (lambda p, other=other: (op(p, other), op(other, p)),):
            for results in (function(p), jax.jit(function)(p)):
                assert all(isinstance(result, jax.Array) for result in results)
                close(results, (op(X, np.asarray(other)), op(np.asarray(other), X)))


def test_methods_conversions_and_numpy(kind):
    p = make(X, kind, mask=MASK)
    assert (p.shape, p.ndim, p.size, p.dtype, len(p)) == ((2, 2), 2, 4, np.float32, 2)
    close([p.sum(), p.mean(), p.max(), p.T[0, 1], p.reshape(4)[1], p.at[0, 0].set(9)[0, 0]], [6, 1.5, 4, 3, -2, 9])
    close([-p, +p, abs(p), np.asarray(p), np.sin(p), jnp.sin(p), list(p)], [-X, X, abs(X), X, np.sin(X), np.sin(X), X])
    assert p.astype(jnp.bfloat16).dtype == jnp.bfloat16
    assert p.tolist() == X.tolist()
    assert (p.itemsize, p.nbytes) == (4, 16)
    scalar = make(2.5, kind)
    assert (float(scalar), int(scalar), bool(scalar), f"{scalar:.2f}", scalar.item()) == (2.5, 2, True, "2.50", 2.5)


def test_a_bound_method_reads_when_it_is_called(kind):
    p = make(X, kind, mask=MASK)
    total = p.sum
    p.value = 2 * X
    assert total() == 2 * X.sum()


def test_an_in_place_operator_is_refused():
    p = hp.Param(X, frozen=True)
    with pytest.raises(TypeError, match=r"p\.value \+= x"):
        p += 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64])
def test_assignment_keeps_the_dtype_and_the_rules(kind, dtype):
    p = make(X.astype(dtype), kind, mask=MASK, frozen=True)
    p.value = Y
    p[0, 1] = 7
    p.value += 1
    equal(p.value, [[3, 8], [4, 3]])
    assert (p.dtype, p.value.dtype, p.frozen) == (dtype, dtype, True)
    equal(p.mask, MASK)


def test_a_bad_assignment_loses_nothing(kind):
    p = make(X, kind, mask=MASK)
    for name, bad, message in [
        ("value", np.ones(3), "does not fit"),
        ("value", 1j, "complex"),
        ("mask", [T, F, T], "does not broadcast"),
        ("frozen", "no", "True or False"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            setattr(p, name, bad)
    with pytest.raises(AttributeError):
        p.froozen = True
    equal(p.value, X)
    equal(p.trainable, MASK)


def test_a_mask_outlives_freezing(kind):
    p = make(X, kind, mask=MASK)
    p.frozen = True
    assert not np.any(p.trainable)
    p.frozen = False
    equal(p.trainable, MASK)
    p.mask = ~MASK
    equal(p.trainable, ~MASK)
    equal(p.value, X)


def test_the_callers_arrays_are_not_shared(kind):
    value, mask = X.copy(), MASK.copy()
    p = make(value, kind, mask=mask)
    value[:], mask[:] = 0, False
    equal(p.value, X)
    equal(p.mask, MASK)


def test_equal_rules_are_equal_aux_data():
    def structure(**options):
        return jax.tree.structure(hp.Param(X, **options))

    spellings = [MASK, MASK.tolist(), MASK * 1, MASK * 1.0, jnp.asarray(MASK), MASK.T.copy().T, (MASK * 1).tolist()]
    assert len({structure(mask=mask) for mask in spellings}) == 1
    assert structure(mask=MASK) != structure(mask=~MASK) != structure() != structure(frozen=True)
    assert not hp.Param(X, mask=MASK).mask.flags.writeable


@pytest.mark.parametrize("options", [{}, {"dynamic_mask": True}, {"storage": "ref"}])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.full((2, 3), 0.5), "mask holds 0.5"),
        (np.full((2, 3), np.nan), "mask holds nan"),
        (np.ones((3, 2), bool), r"mask has shape \(3, 2\).*mask\.T"),
        (np.ones(2, bool), r"mask\[:, None\]"),
        (np.ones((1, 2, 3), bool), "does not broadcast"),
        ([0, 2], "mask holds 2.*indices"),
        ([[T], [T, F]], "mask is not rectangular"),
        ("rows", "mask is a str"),
    ],
)
def test_a_bad_mask_is_refused_with_its_path(mask, message, options):
    with pytest.raises((ValueError, TypeError), match=f"at 'layer/w': .*{message}"):
        hp.wrap({"layer": {"w": jnp.ones((2, 3))}}, mask=mask, **options)


@pytest.mark.parametrize("option", ["frozen", "mask"])
def test_a_traced_rule_is_refused(option):
    with pytest.raises(TypeError, match="at 'w': .*traced.*dynamic_mask=True"):
        jax.jit(lambda flag: hp.wrap({"w": jnp.ones(2)}, **{option: flag}))(True)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (jnp.arange(2), {}, "no gradient"),
        ({"w": 1.0}, {}, "hp.wrap"),
        (hp.Param(1.0), {}, "Param already"),
        (1.0, {"storage": "disk"}, "Choose one of"),
        (1.0, {"storage": "compact"}, "no mask"),
        (1.0, {"storage": "compact", "mask": T, "dynamic_mask": T}, "cannot have dynamic_mask"),
        (1.0, {"storage": "hijax", "dynamic_mask": T}, "cannot have dynamic_mask"),
        (1.0, {"frozen": [T, F]}, "pass mask="),
        (1.0, {"hook": 0.5}, "not a function"),
        (1.0, {"constraint": jnp.exp}, "not a Constraint"),
    ],
)
def test_options_that_make_no_sense_are_refused(value, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hp.Param(value, **options)


@pytest.mark.parametrize("clone", [hp.Param.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_copies_have_the_rules_and_are_independent(clone, kind):
    p = make(X, kind, mask=MASK, frozen=True, hook=hp.hooks.clip(0, 1), constraint=hp.constraints.interval(-5, 5))
    q = clone(p)
    assert jax.tree.structure(q) == jax.tree.structure(p)
    assert q.frozen
    equal(q.raw, p.raw)
    q.value, q.frozen, q.mask = 0, False, True
    assert p.frozen
    close(p.value, X)
    equal(p.mask, MASK)


def test_replace_changes_only_what_it_is_given(kind):
    p = make(X, kind, mask=MASK, frozen=True)
    q = p.replace(value=Y).replace(hook=hp.hooks.scale(2))
    assert (q.frozen, q.storage, q.dynamic_mask, q.hook) == (True, p.storage, p.dynamic_mask, hp.hooks.scale(2))
    equal([q.value, p.value], [Y, X])
    equal(q.mask, MASK)
    with pytest.raises(TypeError, match="'freeze' is not an option"):
        p.replace(freeze=True)


def test_repr():
    assert repr(hp.Param([1.0, 2.0], frozen=True)) == "Param([1., 2.], dtype=float32, frozen=True)"
    assert repr(make([1.0, 2.0], "ref", mask=[T, F])) == "Param([1., 2.], dtype=float32, storage='ref', mask=1/2)"
    assert len(repr(hp.Param(np.ones((500, 500))))) < 300
    seen = []
    jax.jit(lambda p: seen.append(repr(p)))(hp.Param(X, mask=MASK))
    assert seen == ["Param(float32[2, 2], mask=3/4)"]


def test_key_paths():
    paths = jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path), {"w": hp.Param(X)})
    assert jax.tree.leaves(paths) == ["['w'].value"]


@pytest.mark.parametrize("kind", KINDS)
def test_device_put_and_donation(kind):
    p = jax.device_put(make(X, kind, mask=MASK), jax.devices()[1])
    assert p.value.devices() == {jax.devices()[1]}
    doubled = jax.jit(lambda p: p.replace(value=2 * p), donate_argnums=0)(p)
    equal(doubled.value, 2 * X)
    equal(doubled.mask, MASK)
    assert "float32[2, 2]" in repr(p)  # its buffer is gone, and repr still works


@pytest.mark.parametrize("kind", ["array", "dynamic", "compact"])
def test_shapes_without_numbers(kind):
    abstract = jax.eval_shape(lambda: {"w": make(X, kind, mask=MASK), "b": jnp.ones(2)})
    assert abstract["w"].shape == (2, 2)
    frozen = hp.freeze(abstract)
    assert hp.summary(frozen).held == 6
    assert jax.eval_shape(jax.grad(lambda p: p["w"].sum()), frozen)["b"].frozen


@pytest.mark.parametrize("kind", ["array", "dynamic", "compact"])
def test_an_exported_function_keeps_the_rules(kind):
    p = make(X, kind, mask=MASK, hook=hp.hooks.clip(-np.inf, 7))
    exported = jax.export.export(jax.jit(jax.grad(lambda p: jnp.sum(p**2))))(p)
    equal(jax.export.deserialize(exported.serialize()).call(p).raw, [[2, 0], [6, 7]])
