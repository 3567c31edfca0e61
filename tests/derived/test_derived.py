"""A user's own Derived reads like an array everywhere, and the rules of its parts hold."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ALL_KINDS, KINDS, RUNS, F, T, close, cycled, equal, make, step

import hijax_params as hp
from hijax_params import testing

U, V = np.array([[1.0, -2.0], [0.5, 3.0]], np.float32), np.array([2.0, -1.0], np.float32)
MASK = np.array([[T, F], [T, T]])


def scaled(u, v):
    return u * v[..., None, :] ** 2


def derived(kind="array"):
    return hp.Derived(scaled, u=make(U, kind, mask=MASK), v=V)


READS = {
    "operator": lambda w: w**2,
    "jnp": jnp.sin,
    "lax": lambda w: jax.lax.dot(w, U),
    "custom_jvp": jax.nn.relu,
    "softmax": lambda w: jax.nn.softmax(w)[0],
    "products": lambda w: jnp.asarray(U) @ w + U @ w + w @ U,
    "index": lambda w: w[1] * w.T[0],
    "checkpoint": jax.checkpoint(jnp.cos),
    "scan closure": lambda w: jax.lax.scan(lambda c, _: (c @ w, None), jnp.ones(2), length=2)[0],
    "cond": lambda w: jax.lax.cond(True, jnp.sin, jnp.cos, w),
    "unwrap": lambda w: hp.unwrap({"w": w})["w"] ** 3,
}


@pytest.mark.parametrize(("read", "run", "kind"), cycled(READS, RUNS[::-1], KINDS))
def test_every_read_has_the_derivatives_of_the_function(read, kind, run):
    expected = jax.grad(lambda u, v: READS[read](scaled(u, v)).sum(), (0, 1))(jnp.asarray(U), jnp.asarray(V))
    for derivative in (jax.grad, jax.jacfwd):
        grads = hp.unwrap(run(derivative(lambda w: READS[read](w).sum()))(derived(kind)), raw=True)
        close(grads["u"], expected[0] * MASK)
        close(grads["v"], expected[1])


def test_scan_and_vmap_slice_the_parts(run):
    stack = hp.Derived(scaled, u=hp.Param(np.stack([U, 2 * U, 3 * U]), frozen=True), v=np.stack([V, V, 2 * V]))
    expected = np.sum(U * V**2) * np.array([1, 2, 12])
    close(run(jax.vmap(jnp.sum))(stack), expected)
    close(run(lambda w: jax.lax.scan(lambda _, layer: (None, layer.sum()), None, w)[1])(stack), expected)


def test_it_can_be_abstract():
    tree = jax.eval_shape(lambda: {"w": derived()})
    assert (tree["w"].shape, tree["w"].dtype, hp.unwrap(tree)["w"].shape) == ((2, 2), jnp.float32, (2, 2))
    assert hp.summary(hp.freeze(tree, "w/u")).trainable == 2


def test_tree_functions_reach_the_parts_by_either_path():
    tree = {"q": {"kernel": hp.Derived(scaled, u=derived(), v=V)}, "k": {"kernel": jnp.ones(2)}}
    assert hp.summary(hp.freeze(tree, "*/kernel")).trainable == 0
    assert hp.summary(hp.freeze(tree, "q/kernel/u")).trainable == 4
    assert [path for path, _ in hp.ravel(hp.freeze(tree, "*/u/u"))[1].entries[::2]] == [
        "k/kernel",
        "q/kernel/u/v",
        "q/kernel/v",
    ]
    whole = hp.combine(*hp.partition(hp.freeze(tree, "*/v")))
    equal(whole["q"]["kernel"].value, U * V**4)
    close(hp.map(lambda x: 2 * x, tree)["q"]["kernel"].value, U * np.where(MASK, 2, 1) * (2 * V) ** 4)


def test_optimizers_and_the_testing_kit_take_it():
    def loss(params):
        return params["w"].sum()

    params, tx = {"w": derived()}, hp.optimizer(optax.sgd(0.1))
    testing.assert_held_derivatives_zero(loss, params)
    testing.assert_trainable_have_gradients(loss, params)
    new, _ = testing.assert_step_holds(lambda p: step(tx, p, tx.init(p), jax.grad(loss)(p)), params)
    in_place = hp.wrap(params, storage="ref")
    hp.Trainer(optax.sgd(0.1), in_place).step(lambda: loss(in_place))
    for tree in (new, in_place):
        close(tree["w"].parts["u"].value, U - 0.1 * V**2 * MASK)
        close(tree["w"].parts["v"].value, V - 0.2 * V * U.sum(0))


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_copy_is_independent(clone, kind):
    w = derived(kind)
    other = clone(w)
    other.frozen = True
    other.parts["u"].value = 0
    assert other.frozen and not w.frozen
    equal(w.value, U * V**2)


def test_stock_equinox_layers_take_it():
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv1d(2, 2, 1, key=jax.random.key(0)),
            eqx.nn.Lambda(jnp.ravel),
            eqx.nn.Linear(4, 3, key=jax.random.key(1)),
        ]
    )
    adapted = hp.lora(hp.freeze(model), "*/weight", rank=1, key=jax.random.key(2), in_axes=1)
    equal(eqx.filter_jit(lambda model: model(jnp.asarray(U)))(adapted), jax.jit(lambda x: model(x))(U))
    grads, dense = (eqx.filter_grad(lambda model: jnp.sin(model(jnp.asarray(U))).sum())(m) for m in (adapted, model))
    a = adapted.layers[2].weight.parts["a"].value
    close(grads.layers[2].weight.parts["b"].raw, a.T @ dense.layers[2].weight.T)


def test_bad_arguments_are_refused():
    for build, message in [
        (lambda: hp.Derived(U, u=U), "hashable function"),
        (lambda: hp.Derived(scaled), "no parts"),
        (lambda: hp.Derived(scaled, u=U), "missing 1 required"),
        (lambda: hp.Derived(scaled, u=U, v=[1, 2]), "part 'v'.*no gradient"),
        (lambda: hp.Derived(lambda u: (u, u), u=U), "one array"),
        (lambda: hp.Param(derived()), "or a Derived"),
    ]:
        with pytest.raises(TypeError, match=message):
            build()


SETS = {
    "simplex": (
        [[0.2, 0.3, 0.5], [0.9, 0.05, 0.05]],
        lambda x: (x > 0).all() and np.allclose(x.sum(-1), 1),
        [0.5, 0.6],
    ),
    "orthogonal": ([[0, -1.0], [0.6, 0], [-0.8, 0]], lambda x: np.allclose(x.T @ x, np.eye(2), atol=1e-5), U),
    "positive_definite": (
        [[2.0, -1.0], [-1.0, 3.0]],
        lambda x: (x == x.T).all() and min(np.linalg.eigvalsh(x)) > 0,
        [[1.0, 2], [2, 1]],
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_a_parameter_starts_where_it_is_put_and_stays_in_its_set(name):
    start, is_inside, outside = SETS[name]
    build = getattr(hp.derived, name)
    p, tx = build(np.array(start)), hp.optimizer(optax.adamw(0.3))
    close(p.value, start)
    close(jax.vmap(jnp.asarray)(build(np.array([start] * 4))), [start] * 4)
    state, train = tx.init(p), jax.jit(lambda p, s: step(tx, p, s, jax.grad(lambda p: p[0, 0] - p[1, 1] + p[0, 1])(p)))
    for _ in range(5):
        p, state = train(p, state)
    assert is_inside(np.asarray(p)) and not np.allclose(p, start, atol=0.1)
    assert jax.tree.structure(p) == jax.tree.structure(build(np.array(start)))
    with pytest.raises(ValueError, match=r"Pass x|Start from"):
        build(np.array(outside))


def test_a_wide_orthogonal_matrix_has_orthonormal_rows():
    p = hp.map(lambda x: x + jnp.arange(6.0).reshape(2, 3), hp.derived.orthogonal(np.eye(2, 3)))
    close(p @ p.T, np.eye(2))
