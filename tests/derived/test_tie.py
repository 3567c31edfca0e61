"""A tie has no leaf, and all of its gradient goes to its target."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import F, T, close, equal, step

import hijax_params as hp

TABLE = np.arange(6.0, dtype=np.float32).reshape(3, 2)


def tied(**options):
    return hp.tie(
        {"embed": hp.Param(TABLE, **options), "head": jnp.zeros((2, 3))}, "head", to="embed", fn=jnp.transpose
    )


def loss(params):
    values = hp.unwrap(params)
    return values["embed"].sum() + jnp.sum(values["head"] ** 2)


def test_both_uses_train_one_parameter_under_its_rules(run):
    params, tx = tied(mask=[T, F], hook=hp.hooks.clip(-6, 6)), hp.optimizer(optax.sgd(1.0))
    new = run(lambda p: step(tx, p, tx.init(p), jax.grad(loss)(p))[0])(params)
    assert len(jax.tree.leaves(new)) == 1
    equal(hp.unwrap(new)["head"].T, TABLE - np.minimum(1 + 2 * TABLE, 6) * [1, 0])


def test_a_direct_read_names_the_ways_to_resolve_it():
    assert tied()["head"].shape == (2, 3)
    for read in (lambda w: w.value, jnp.sum, lambda w: jnp.ones(2) @ w, jax.nn.relu):
        with pytest.raises(TypeError, match=r"tied to 'embed'.*hp\.unwrap.*hp\.specialize.*hp\.ravel"):
            read(tied()["head"])


def test_it_follows_its_tree_into_another_and_out_of_it():
    equal(hp.unwrap({"embed": 0.0, "model": tied()})["model"]["head"], TABLE.T)
    nested = hp.tie({"params": {"a": 1.0, "b": 2.0}}, "params.b", to="params/a")
    assert hp.unwrap(nested["params"]) == {"a": 1, "b": 1}
    with pytest.raises(ValueError, match="tied to 'embed', which is not in this tree"):
        hp.unwrap({"head": tied()["head"]})


def test_it_follows_an_adapter_on_its_target_and_can_be_merged():
    params = hp.map(lambda x: x + 1, hp.lora(hp.quantize(tied(), "*"), "embed", rank=1, key=jax.random.key(0)))
    equal(hp.unwrap(params)["head"], params["embed"].T)
    equal(hp.merge(params)["head"].value, params["embed"].T)
    assert hp.merge(hp.freeze(tied()), "head")["head"].frozen


def test_one_param_in_two_places_can_be_tied():
    shared = hp.Param(1.0)
    assert jax.grad(lambda p: sum(hp.unwrap(p)))(hp.tie([shared, shared], "1", to="0"))[0].raw == 2


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_a_shared_fit_parameter_is_one_entry(inner, run):
    nll = inner(
        lambda p: (p["a"] - 1) ** 2 / 2 + jnp.square(p["b"] - 3) / 2 + 0 * jnp.sin(p["b"]) * jax.nn.relu(p["b"])
    )
    params = hp.tie({"a": 2.0, "b": 0.0}, "b", to="a")
    vector, unravel = hp.ravel(params)
    assert float(unravel(vector + 1)["b"]) == 3
    close(run(jax.grad(lambda vector: nll(unravel(vector))))(vector + 1), [2])
    with pytest.raises(TypeError, match="tied to"):  # and not a gradient that lacks the tie's share
        run(jax.grad(nll))(unravel(vector))
    for tree in (params, unravel(vector)):
        close(run(lambda tree: hp.covariance(nll, tree))(tree), [[0.5]])


@pytest.mark.parametrize(
    ("path", "to", "message"),
    [
        ("a", "nothing", "to='nothing' is not the path"),
        ("nothing", "a", "path='nothing' is not the path"),
        ("a", "a", "cycle: 'a' -> 'a'"),
        ("a", "b", "cycle: 'a' -> 'b' -> 'a'"),
        ("c", "a", r"at 'c': it has shape \(2, 3\).*fn=jnp.transpose"),
    ],
)
def test_a_bad_tie_is_refused(path, to, message):
    params = hp.tie({"a": TABLE, "b": TABLE, "c": TABLE.T}, "b", to="a")
    with pytest.raises(ValueError, match=message):
        hp.tie(params, path, to=to)


def test_a_tie_from_unravel_is_never_stale():
    vector, unravel = hp.ravel(hp.tie({"a": hp.Param(2.0), "b": 0.0}, "b", to="a"))
    best = pickle.loads(pickle.dumps(unravel))(vector)
    best["a"].value = 5
    assert best["b"].value == 5
    with pytest.raises(TypeError, match="tied to"):
        _ = jax.jit(lambda p: p | {"a": p["a"] + 1})(best)["b"].value


def test_a_subtree_does_not_bind_to_a_namesake_of_the_target():
    tree = hp.tie({"embed": 1.0, "decoder": {"embed": 7.0, "head": 0.0}}, "decoder/head", to="embed")
    with pytest.raises(ValueError, match="not in this tree"):
        hp.unwrap(tree["decoder"])


def test_a_tie_follows_a_cast_and_has_no_flag_of_its_own():
    head = hp.freeze(tied(), dtype=jnp.bfloat16)["head"]
    assert head.dtype == jnp.bfloat16
    with pytest.raises(AttributeError, match="Freeze or release that"):
        head.frozen = True


def test_an_adapted_tie_follows_its_tree_into_another():
    tree = hp.lora(tied(), "head", rank=1, key=jax.random.key(0))
    equal(hp.unwrap({"model": tree, "embed": jnp.zeros((3, 2))})["model"]["head"], TABLE.T)


def test_in_a_stack_of_trees_each_member_is_tied_on_its_own(run):
    ensemble = jax.tree.map(lambda x: jnp.stack([x, -x]), tied())
    equal(run(hp.unwrap)(ensemble)["head"], [TABLE.T, -TABLE.T])
    equal(run(hp.specialize(lambda tree: tree["head"]))(ensemble), [TABLE.T, -TABLE.T])


POSITIVE, DOUBLE = hp.constraints.positive(), hp.hooks.scale(2)
SQUARE = np.full((2, 2), 0.5, np.float32)


@pytest.mark.parametrize(
    ("target", "source", "fn", "lost"),
    [
        ({"bounds": (0, None)}, {"bounds": (0, None)}, lambda a: 1 - a, "bounds"),
        ({"bounds": (0, 2)}, {"bounds": (0, 1)}, None, "bounds"),
        ({"bounds": (0, [1, 2])}, {"bounds": (0, [1, 2])}, jnp.transpose, "bounds"),
        ({"constraint": POSITIVE}, {"constraint": POSITIVE}, lambda a: 1 - a, "constraint"),
        ({}, {"constraint": POSITIVE, "hook": DOUBLE}, None, "constraint and hook"),
        ({"mask": [T, F]}, {"frozen": True}, None, "frozen flag"),
        ({}, {"frozen": True, "storage": "ref"}, None, "frozen flag"),
        ({"mask": [T, F]}, {"mask": [T, F], "dynamic_mask": True}, jnp.transpose, "mask"),
        ({"bounds": (0, 1)}, {"bounds": (0, None)}, None, None),
        ({"constraint": POSITIVE, "hook": DOUBLE}, {"constraint": POSITIVE, "hook": DOUBLE}, jnp.transpose, None),
        ({"frozen": True}, {"frozen": True}, lambda a: 1 - a, None),
        ({"mask": [[T], [F]]}, {"mask": [T, F]}, jnp.transpose, None),
        ({"storage": "ref"}, {"storage": "ref"}, lambda a: 1 - a, None),
    ],
)
def test_a_tie_is_refused_unless_its_target_keeps_its_rules(target, source, fn, lost):
    params = {"a": hp.Param(SQUARE, **target), "b": hp.Param(SQUARE, **source)}
    if lost:
        with pytest.raises(ValueError, match=f"at 'b': .*tying it to 'a' would drop its {lost}\\. Give the target"):
            hp.tie(params, "b", to="a", fn=fn)
    else:
        close(hp.unwrap(hp.tie(params, "b", to="a", fn=fn))["b"], SQUARE)


def test_a_set_and_a_quantized_weight_have_rules_too():
    params = {"free": SQUARE, "codes": SQUARE, "p": hp.derived.simplex(SQUARE), "q": hp.derived.simplex(SQUARE)}
    params = hp.quantize(params, "codes")
    for path, lost in [("p", "constraint"), ("codes", "frozen flag")]:
        with pytest.raises(ValueError, match=f"would drop its {lost}"):
            hp.tie(params, path, to="free")
    close(hp.unwrap(hp.tie(params, "p", to="q"))["p"], SQUARE)


def test_a_frozen_weight_can_be_tied_to_an_adapter_on_a_frozen_base():
    params = hp.lora(hp.freeze({"a": SQUARE, "b": 0 * SQUARE}), "a", rank=1, key=jax.random.key(0))
    close(hp.unwrap(hp.tie(params, "b", to="a"))["b"], SQUARE)
    with pytest.raises(ValueError, match="would drop its frozen flag"):
        hp.tie(hp.unfreeze(params, "a/base"), "b", to="a")
