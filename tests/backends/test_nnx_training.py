"""NNX modules under the tree functions, `Optimizer`, checkpoints, custom gradients and fixed points."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx
from helpers import IS_LONG, KINDS, F, T, close, cycled, equal
from test_nnx import GRADS, MODES, Holder, masked

import hijax_params as hp
import hijax_params.nnx as hpx

MOMENTUM = optax.sgd(0.1, momentum=0.9)


def total(model):
    return sum(jnp.sum(w[...]) for _, w in nnx.to_flat_state(nnx.state(model, nnx.Param)))


def step(model, optimizer):
    optimizer.update(model, nnx.grad(total)(model))


def linear(kernel):
    kernel = jnp.asarray(kernel, float)
    return nnx.Linear(*kernel.shape, use_bias=False, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0))


def network():
    """A shared variable, a shared sub-module, a subclass with metadata, and state."""
    block = Holder(w=nnx.LoRAParam(jnp.arange(1.0, 5.0), note="mine"), mean=nnx.BatchStat(jnp.ones(2)))
    tied = nnx.Param(jnp.ones(2))
    return Holder(a=block, b=nnx.List([block]), x=tied, y=tied, rngs=nnx.Rngs(0))


# Tree functions

REBUILDS = {
    "freeze": lambda model: hp.freeze(model, "b/0/w"),
    "freeze another": lambda model: hp.freeze(model, "y"),
    "unwrap": lambda model: hp.unwrap(hp.freeze(model)),
    "partition": lambda model: hp.combine(*hp.partition(hp.freeze(model, "x"))),
    "ravel": lambda model: (lambda vector, unravel: unravel(vector))(*hp.ravel(model)),
    "prune": lambda model: hp.pruning.apply(model, {"a/w": np.ones(4, bool)}),
    "load": lambda model: hp.save("model", hp.freeze(model)) or hp.load("model", like=model),
}


@pytest.mark.parametrize("rebuild", REBUILDS)
def test_a_new_model_shares_within_itself_and_nothing_with_the_old(rebuild, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = network()
    new = REBUILDS[rebuild](old)
    assert new.a is new.b[0] and new.x is new.y
    assert isinstance(new.a.w, nnx.LoRAParam) and new.a.w.note == "mine" and type(new.a.mean) is nnx.BatchStat
    equal(new.a.w[...], [1, 2, 3, 4])
    nodes = [{id(node) for _, node in nnx.iter_graph(m) if isinstance(node, nnx.Variable)} for m in (old, new)]
    assert len(nodes[0]) == len(nodes[1]) and not nodes[0] & nodes[1]
    assert type(old.a.w) is nnx.LoRAParam


def test_paths_and_counts_are_those_of_the_parameters():
    for tree in (network(), nnx.state(network())):
        summary = hp.summary(hp.freeze(tree, "a/*"))
        assert [(row.path, row.held) for row in summary.rows] == [("a/w", 4), ("x", 0)]
    with pytest.raises(ValueError, match="'a/mean' matches no parameter"):
        hp.freeze(network(), "a/mean")


def test_unwrap_gives_the_stock_model_back():
    assert jax.tree.structure(hp.unwrap(hp.freeze(network()))) == jax.tree.structure(network())


def test_load_weights_takes_a_part_by_path_and_keeps_the_rules():
    model = hpx.load_weights(hp.freeze(network()), {"x": np.full(2, 3.0), "a": {"mean": np.full(2, 5.0)}})
    assert model.y.frozen and type(model.a.mean) is nnx.BatchStat
    equal([model.y[...], model.b[0].mean[...]], [[3, 3], [5, 5]])


def test_a_core_param_in_a_stock_variable_is_seen():
    model = hp.wrap(Holder(w=nnx.Param(hp.Param(jnp.ones(2), frozen=True))))
    assert isinstance(model.w, hpx.Param) and model.w.frozen


def test_parameters_that_cannot_be_reached_are_an_error():
    class Opaque(Holder, pytree=False):
        pass

    model = Holder(inner=Opaque(w=nnx.Param(jnp.ones(2))))
    with pytest.raises(TypeError, match="at 'inner': Opaque is not a pytree.*nnx.split"):
        hp.freeze(model)
    graphdef, state = nnx.split(model)
    model = nnx.merge(graphdef, hp.wrap(state, mask=[T, F]))
    step(model, hpx.Optimizer(model, MOMENTUM))
    close(model.inner.w[...], [0.9, 1])
    with pytest.raises(TypeError, match="at 'w'.*dict of arrays"):
        hp.freeze(Holder(w=nnx.Param({"a": jnp.ones(2)})))


# Layers and transforms. `test_all_backends.py` has the table of them.


@pytest.mark.parametrize(("mode", "dynamic_mask"), cycled(MODES, [F, T]))
def test_a_mask_may_differ_between_the_layers_of_a_scan(mode, dynamic_mask):
    def product(stack):
        return nnx.scan(lambda x, layer: x * layer.w, out_axes=nnx.Carry, **MODES[mode])(1.0, stack)

    stack = Holder(w=hpx.Param(jnp.array([2.0, 3.0, 4.0]), mask=[F, F, T], dynamic_mask=dynamic_mask))
    if not dynamic_mask:
        with pytest.raises(ValueError, match="dynamic_mask=True"):
            jax.eval_shape(jax.grad(product), hp.wrap(stack, hook=hp.hooks.scale(2.0)))
    value, grads = jax.jit(jax.value_and_grad(product))(stack)
    equal([value, *grads.w.raw], [24, 0, 0, 6])


@pytest.mark.parametrize(("kind", "mode"), cycled(KINDS, ["graph", "tree"]))
def test_a_module_can_be_broadcast_into_vmap_and_scan(kind, mode):
    def loss(model):
        xs = nnx.vmap(lambda model, x: model.w.sum() * x, in_axes=(None, 0), **MODES[mode])(model, jnp.ones(3))
        scan = nnx.scan(lambda model, x: model.w.sum() + x, in_axes=(None, 0), out_axes=0, **MODES[mode])
        return scan(model, xs).sum()

    equal(jax.jit(jax.grad(loss))(masked(kind)).w.raw, [6, 0])


def test_rules_declared_under_vmap_hold_in_the_stack():
    @jax.jit
    def gradient():
        stack = nnx.vmap(lambda x: Holder(w=hpx.Param(x, mask=[T, F]), b=hpx.Param(x, frozen=True)))(jnp.ones((3, 2)))
        return nnx.grad(lambda stack: nnx.vmap(total)(stack).sum())(stack)

    grads = gradient()
    equal([grads["w"].raw, grads["b"].raw], [[[1, 0]] * 3, [[0, 0]] * 3])


def test_batch_statistics_are_held_by_eval_and_not_by_freeze():
    model = hp.freeze(Holder(a=nnx.BatchNorm(1, rngs=nnx.Rngs(0)), b=nnx.BatchNorm(1, rngs=nnx.Rngs(0))))
    model.b.eval()
    nnx.jit(lambda model, x: model.a(x) + model.b(x))(model, np.full((2, 1), 100.0))
    close([model.a.mean[0], model.b.mean[0]], [1, 0])


def test_weight_norm_trains_its_scale_over_a_frozen_kernel_after_unwrap():
    model = hp.freeze(nnx.WeightNorm(linear([[3], [4]]), rngs=nnx.Rngs(0)), "layer_instance/*")
    grads = jax.jit(jax.grad(lambda model: hp.unwrap(model)(jnp.ones(2)).sum()))(model)
    close(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(grads)]), [0, 0, 7 / 5])


# Optimizer


@pytest.mark.parametrize("kind", KINDS if IS_LONG else ["array", "compact"])
def test_adamw_moves_no_held_entry(kind):
    model = masked(kind)
    model.frozen, model.stock = hpx.Param(1.0, frozen=True, **KINDS["dynamic"]), nnx.Param(jnp.ones(()))
    optimizer = hpx.Optimizer(model, optax.adamw(0.1, weight_decay=0.1))
    nnx.jit(step)(model, optimizer)
    close([model.w[0], model.stock[...]], [0.89, 0.89])
    equal([model.w[1], model.frozen[...], *model.w.mask, optimizer.step[...]], [2, 1, T, F, 1])
    assert type(model.stock) is nnx.Param and isinstance(optimizer, nnx.Optimizer)
    assert len(jax.tree.leaves(optimizer.opt_state)) == 5  # a count, and two moments for each that trains


def test_a_frozen_gradient_has_no_influence():
    model = Holder(a=hpx.Param(0.0), b=hpx.Param(0.0, frozen=True))
    optimizer = hpx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)))
    optimizer.update(model, {"a": 3.0, "b": 4.0})
    close([model.a[...], model.b[...]], [-1, 0])


@pytest.mark.parametrize("mode", [*MODES, "eager"])
def test_the_optimizer_follows_frozen_between_steps(mode):
    model = Holder(a=hpx.Param(1.0), b=hpx.Param(1.0))
    optimizer, train = hpx.Optimizer(model, MOMENTUM), nnx.jit(step, **MODES[mode]) if mode in MODES else step
    for frozen, expected in [(F, [0.9, 0.9]), (T, [0.9, 0.71]), (F, [0.8, 0.439])]:
        model.a.frozen = frozen
        train(model, optimizer)
        close([model.a[...], model.b[...]], expected)


def test_a_named_step_count_starts_again_for_a_released_parameter():
    model = Holder(a=hpx.Param(0.0), b=hpx.Param(0.0, frozen=True))
    tx = optax.scale_by_schedule(lambda count: count + 1.0)
    optimizer, train = hpx.Optimizer(model, tx, step_counts={optax.ScaleByScheduleState: "count"}), nnx.jit(step)
    train(model, optimizer)
    model.b.frozen = False
    train(model, optimizer)
    equal([model.a[...], model.b[...]], [1 + 2, 1])


def test_pruning_inside_jit_stays_pruned():
    @nnx.jit
    def prune(model):
        nnx.update(model, nnx.state(hp.pruning.apply(model, hp.pruning.magnitude(model, 0.5))))

    model = linear([[1, 2], [3, 4]])
    optimizer, train = hpx.Optimizer(model, MOMENTUM), nnx.jit(step)
    train(model, optimizer)
    prune(model)
    train(model, optimizer)
    close(model.kernel[...], [[0, 0], [2.71, 3.71]])


def test_adapt_prepares_the_state_for_a_loop():
    model = Holder(a=hpx.Param(1.0), b=hpx.Param(1.0))
    optimizer = hpx.Optimizer(model, MOMENTUM)
    model.a.frozen = True
    optimizer.adapt(model)
    nnx.fori_loop(0, 2, lambda _, carry: step(*carry) or carry, (model, optimizer))
    close([model.a[...], model.b[...]], [1, 0.71])


@pytest.mark.parametrize(
    ("case", "grad"), cycled(["stock none", "stock nnx", "stock jax", "compact jax"], ["jax", "graph", "simple"])
)
def test_a_shared_variable_trains_as_one(case, grad):
    kind, jit = case.split()
    block = Holder(w=nnx.Param(jnp.array([2.0])) if kind == "stock" else hpx.Param([2.0], mask=T, **KINDS[kind]))
    model = Holder(a=block, b=block, w=block.w)

    def train(model, optimizer):
        optimizer.update(model, GRADS[grad](lambda m: (3 * m.a.w + 4 * m.b.w + m.w).sum())(model))
        return (model, optimizer) if jit == "jax" else None

    train = {"none": train, "nnx": nnx.jit(train), "jax": jax.jit(train)}[jit]
    optimizer = hpx.Optimizer(model, MOMENTUM)
    for expected in (1.2, -0.32):
        model, optimizer = train(model, optimizer) or (model, optimizer)
        close([model.a.w[0], model.b.w[0], model.w[0]], [expected] * 3)
    assert len(jax.tree.leaves(optimizer.opt_state)) == 1


def test_copies_of_a_shared_variable_must_keep_equal_rules():
    w = hpx.Param(1.0)
    optimizer = hpx.Optimizer(Holder(a=w, b=w), MOMENTUM)
    with pytest.raises(ValueError, match=r"\['a', 'b'\] were one variable"):
        step(Holder(a=w, b=w.replace(frozen=True)), optimizer)


def test_a_copy_of_a_variable_is_not_tied_to_it():
    w = hpx.Param(1.0)
    model = Holder(a=w, b=w.copy())
    hpx.Optimizer(model, MOMENTUM).update(model, {"a": 1.0, "b": 2.0})
    close([model.a[...], model.b[...]], [0.9, 0.8])


def test_wrt_selects_and_other_variables_stay():
    model = hp.wrap(Holder(a=nnx.LoRAParam(1.0), b=nnx.Param(1.0), c=nnx.BatchStat(1.0), d=nnx.Cache(1.0)))
    grads = jax.grad(lambda model: sum(jax.tree.leaves(model)))(model)
    hpx.Optimizer(model, MOMENTUM, wrt=(nnx.LoRAParam, nnx.Cache)).update(model, grads)
    close(jax.tree.leaves(model), [0.9, 1, 1, 0.9])
    with pytest.raises(ValueError, match="selects no variable"):
        hpx.Optimizer(model, MOMENTUM, wrt=nnx.Intermediate)


def test_the_optimizer_refuses_a_stock_variable_whose_flag_was_not_taken_over():
    with pytest.raises(TypeError, match=r"nnx.grad ignores.*hp.wrap\(model, Param\)"):
        hpx.Optimizer(Holder(w=nnx.Param(jnp.ones(2), frozen=True)), MOMENTUM)
    with pytest.raises(TypeError, match=r"'w' has frozen=True.*hp.wrap"):
        hp.optimizer(MOMENTUM).init(Holder(w=nnx.Param(jnp.ones(2), frozen=True)))


@pytest.mark.parametrize(
    ("rule", "around"), [({"mask": [T, F]}, lambda tx: tx), ({"frozen": True}, optax.chain)], ids=["mask", "frozen"]
)
def test_the_stock_optimizer_does_not_hide_held_entries_from_ours(rule, around):
    model = Holder(w=hpx.Param(jnp.ones(2)))
    optimizer = nnx.Optimizer(model, around(hp.optimizer(MOMENTUM)), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    model.w.set_metadata(**rule)
    with pytest.raises(TypeError, match=r"'w' is frozen or masked.*hijax_params.nnx.Optimizer"):
        optimizer.update(model, nnx.state(model))
    close(model.w[...], 0.9)


def test_a_failed_update_changes_nothing():
    model = Holder(a=hpx.Param(1.0), b=hpx.Param(1.0))
    optimizer = hpx.Optimizer(model, MOMENTUM)
    with pytest.raises(ValueError, match="nothing at 'b'"):
        optimizer.update(model, {"a": 1.0})
    with pytest.raises(errors.TraceContextError):
        nnx.jit(lambda model: optimizer.update(model, {"a": 1.0, "b": 1.0}))(model)
    model.b.frozen = True
    optimizer.update(model, {"a": 1.0})
    close([model.a[...], model.b[...], optimizer.step[...]], [0.9, 1, 1])


def test_a_line_search_gets_a_state_to_merge():
    def loss(model):
        return jnp.sum((model.w - 5) ** 2) + (model.b - 3) ** 2

    @nnx.jit
    def train(model, optimizer):
        graphdef = nnx.graphdef(model)
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads, value=value, grad=grads, value_fn=lambda s: loss(nnx.merge(graphdef, s)))

    model = masked()
    model.b = nnx.Param(jnp.zeros(()))
    search = optax.scale_by_backtracking_linesearch(5, decrease_factor=0.5, increase_factor=1.0)
    train(model, hpx.Optimizer(model, optax.chain(optax.sgd(1.0), search)))
    close([*model.w[...], model.b[...]], [5, 2, 3])


def test_training_resumes_from_a_checkpoint(tmp_path):
    def build():
        model = network()
        return {"model": model, "optimizer": hpx.Optimizer(model, MOMENTUM)}

    saved, train = build(), nnx.jit(step)
    saved["model"] = hp.wrap(hp.freeze(saved["model"], "x"), "a/w", mask=[T, T, T, F], dynamic_mask=True)
    train(*saved.values())
    saved["model"].rngs(), saved["model"].a.mean.set_value(jnp.full(2, 7.0))
    hp.save(tmp_path / "run", saved)

    model, optimizer = hp.load(tmp_path / "run", like=build()).values()
    train(model, optimizer)
    close(model.a.w[...], [0.71, 1.71, 2.71, 4])
    equal([*model.y[...], *model.a.mean[...], optimizer.step[...], model.rngs.default.count[...]], [1, 1, 7, 7, 2, 1])
    assert model.x is model.y and model.x.frozen


# Custom gradients and fixed points


def doubled(apply, params, x):
    y, vjp = jax.vjp(apply, params, x)
    return y, lambda dy: (jax.tree.map(lambda g: 2 * g, vjp(dy)[0]), vjp(dy)[1])


@pytest.mark.parametrize(("kind", "grad"), cycled(KINDS if IS_LONG else ["array"], list(GRADS)[::-1]))
def test_a_sub_module_gets_a_custom_gradient_and_a_fixed_point(kind, grad):
    def loss(model):
        y = hp.custom_gradient(model.outer, doubled)(jnp.full(2, 3.0))
        return y.sum() + hp.fixed_point(lambda z: model.cell(jnp.tile(z, 2)) + 1, jnp.zeros(1)).sum()

    model = hp.wrap(Holder(outer=linear([[2], [2]]), cell=linear([[0.25], [0.25]])), mask=[[T], [F]], **KINDS[kind])
    grads = nnx.jit(lambda model: nnx.state(GRADS[grad](loss)(model)))(model)
    close([grads["outer"]["kernel"].raw, grads["cell"]["kernel"].raw], [[[6], [0]], [[4], [0]]])


class Noisy(nnx.Module):
    def __init__(self):
        self.a, self.rngs, self.seen = hpx.Param([0.5, 0.5], mask=[T, F]), nnx.Rngs(0), nnx.BatchStat(jnp.zeros(2))

    def __call__(self, z):
        result = self.a * z + self.rngs.uniform((2,)) + self.seen
        self.seen[...] += z
        return result


@pytest.mark.parametrize("has_other_state", [T, F])
@pytest.mark.parametrize(
    "call", [hpx.fixed_point, lambda fn, *args: hpx.custom_gradient(fn, jax.vjp)(*args)], ids=["solve", "custom"]
)
def test_an_assignment_to_a_ref_happens_once(call, has_other_state):
    def counted(model, z):
        model.in_ref[...] += 1
        if has_other_state:
            model.other[...] += model.in_ref[...]
        return z / 2

    model = Holder(in_ref=hpx.Param(0.0, storage="ref"), other=nnx.BatchStat(jnp.zeros(())))
    call(counted, model, 0.0)
    equal([model.in_ref[...], model.other[...]], [1, has_other_state])


def test_a_fixed_point_has_one_key_and_advances_the_state_once():
    def loss(model):
        (z, aux), info = hpx.fixed_point(lambda m, z: (m(z), z), model, jnp.zeros(2), has_aux=True, return_info=True)
        return z.sum(), (aux, info.converged)

    model, noise = Noisy(), nnx.Rngs(0).uniform((2,))
    grads, (z, converged) = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    close([z, model.seen[...], grads["a"].raw], [2 * noise, 2 * noise, [4 * noise[0], 0]])
    assert converged and model.rngs.default.count[...] == 1


def test_a_custom_gradient_advances_the_state_once():
    call = hpx.custom_gradient(lambda model, x: model(x), doubled)
    model, noise = Noisy(), nnx.Rngs(0).uniform((2,))
    value, grads = nnx.jit(nnx.value_and_grad(lambda model: call(model, jnp.full(2, 3.0)).sum()))(model)
    close([value, *grads["a"].raw, *model.seen[...]], [3 + noise.sum(), 6, 0, 3, 3])
    assert model.rngs.default.count[...] == 1
    with pytest.raises(TypeError, match="and a module"):
        call(jnp.ones(2))


def test_loading_ties_what_the_template_ties(tmp_path):
    def tied():
        w = hpx.Param(jnp.ones(2))
        return nnx.Dict(a=w, b=w)

    copies = jax.jit(lambda model: model)(tied())
    hp.save(tmp_path / "equal", copies)
    loaded = hp.load(tmp_path / "equal", like=tied())
    assert loaded.a is loaded.b
    copies.b[...] = 2.0
    hp.save(tmp_path / "different", copies)
    with pytest.raises(ValueError, match="'b': `like` shares it with 'a'"):
        hp.load(tmp_path / "different", like=tied())
    with pytest.raises(ValueError, match="'a' and 'b' are one parameter"):
        hpx.load_weights(tied(), copies)


class Scaled(nnx.Module):
    """`w * x + b`, scaled by a statistic, whose rule gives `w` alone a gradient: twice the sum over the examples."""

    def __init__(self):
        self.inner = Holder(w=hpx.Param([1.0, 2.0], mask=[T, F]), b=nnx.Param(jnp.ones(2)))
        self.scale = nnx.BatchStat(jnp.full(2, 5.0))

    @staticmethod
    def rule(apply, params, x, is_training):
        kinds = dict(zip(apply.paths, apply.kinds, strict=True))
        assert kinds == {"inner/w": "param", "inner/b": "param", "scale": "state"}

        def backward(dy):
            def one(x, dy):
                return jax.vjp(lambda params: apply(params, x, is_training, shift=1.0), params)[1](dy)[0]

            each = zip(jax.vmap(one)(x, dy), apply.select("inner/w"), strict=True)
            return [2 * g.sum(0) if chosen else None for g, chosen in each], None, None

        return apply(params, x, is_training), backward

    @hpx.custom_gradient(rule=rule)
    def __call__(self, x, is_training, shift=0.0):
        y = self.scale * (self.inner.w * (x + shift) + self.inner.b)
        if is_training:
            self.scale[...] += 1
        return y


@pytest.mark.parametrize("is_training", [T, F])
def test_a_method_has_a_rule_with_paths_other_shapes_keywords_and_a_flag(is_training):
    model, x = Scaled(), jnp.array([[1.0, 1.0], [2.0, 2.0]])
    value, grads = nnx.value_and_grad(lambda model: model(x, is_training).sum())(model)
    close([value, *grads["inner"]["w"].raw, *grads["inner"]["b"][...]], [5 * (9 + 4), 2 * 5 * (2 + 3), 0, 0, 0])
    equal(model.scale[...], [5 + is_training] * 2)


# Everyday code


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "assign",
    [lambda w, x: w.__setitem__(..., x), lambda w, x: w.set_value(x), lambda w, x: setattr(w, "raw", x)],
    ids=["item", "set_value", "raw"],
)
def test_an_update_that_is_assigned_to_a_frozen_weight_is_refused_its_gradient(assign, jit):
    def loss(model):
        assign(model.layer.kernel, model.layer.kernel[...] + model.a @ model.b)
        return model.layer(jnp.ones(2)).sum()

    model = Holder(layer=hp.freeze(linear([[1], [2]])), a=nnx.Param(jnp.ones((2, 1))), b=nnx.Param(jnp.ones((1, 1))))
    with pytest.raises(TypeError, match="hp.lora"):
        nnx.grad(jit(loss))(model)
    assert jit(loss)(model) == 5


def test_a_frozen_layer_that_normalizes_in_place_still_runs():
    model = hp.freeze(nnx.SpectralNorm(linear([[3], [4]]), rngs=nnx.Rngs(0)))
    close(
        nnx.jit(nnx.grad(lambda model, x: model(x).sum(), argnums=(0, 1)))(nnx.clone(model), jnp.ones(2))[1], [0.6, 0.8]
    )
    grads, dx = nnx.jit(nnx.grad(lambda model, x: hp.unwrap(model)(x).sum(), argnums=(0, 1)))(model, jnp.ones(2))
    close([grads["layer_instance"]["kernel"].raw[:, 0], dx], [[0, 0], [0.6, 0.8]])
    close([*model.layer_instance.kernel[:, 0], model.batch_stats["kernel", "sigma"][...]], [3, 4, 5])


@pytest.mark.parametrize(("kind", "mode"), cycled(KINDS if IS_LONG else ["array", "dynamic"], MODES))
def test_a_step_stops_at_the_bounds(kind, mode):
    model = Holder(w=hpx.Param([1.0, 2.0, 3.0], mask=[T, T, F], bounds=([0.95, 0, 0], 5), **KINDS[kind]))
    nnx.jit(step, **MODES[mode])(model, hpx.Optimizer(model, MOMENTUM))
    close(model.w[...], [0.95, 1.9, 3])
    assert float(model.w[0]) >= 0.95 and model.w.bounds[1].max() == 5


def test_weights_outside_the_bounds_are_refused():
    model = Holder(w=hpx.Param(jnp.ones(2), bounds=(0, 1)))
    graphdef, outside = nnx.graphdef(model), {"w": jnp.array([1.0, 2.0])}
    for load in (lambda: nnx.update(model, outside), lambda: nnx.merge(graphdef, outside)):
        with pytest.raises(ValueError, match=r"entry \[1\].*outside its bounds"):
            load()
    nnx.update(model, nnx.state(Holder(w=hpx.Param(jnp.zeros(2), frozen=True))))
    assert model.w.frozen and model.w.bounds == (0, 1)
    assert nnx.merge(graphdef, {"w": jnp.zeros(2)}).w.bounds == (0, 1)


def test_a_value_on_the_edge_of_its_constraint_comes_back():
    model = Holder(w=hpx.Param(0.5, constraint=hp.constraints.interval(0.0, 1.0)))
    model.w.raw = 18.0
    graphdef, state = nnx.split(model)
    nnx.update(model, nnx.to_pure_dict(state))
    close([model.w[...], nnx.merge(graphdef, nnx.to_pure_dict(state)).w[...]], [1, 1])


@pytest.mark.parametrize(("kind", "form"), cycled(KINDS, [lambda model: model, nnx.state]))
def test_a_step_by_hand_with_map_and_raw_gradients(kind, form):
    model = masked(kind, constraint=hp.constraints.custom(lambda x: 2 * x, lambda y: y / 2))
    model.b, model.mean = nnx.Param(jnp.ones(())), nnx.BatchStat(jnp.ones(()))
    grads = nnx.grad(total)(model)
    plain = hp.unwrap(grads, raw=True)
    assert type(plain["w"]) is nnx.Param
    equal(plain["w"][...], [2, 0])
    for given in (grads, plain):
        new = hp.map(lambda w, g: w - 0.1 * g + 1, form(model), given)
        assert jax.tree.structure(new) == jax.tree.structure(form(model))
        close([*new.w[...], new.b[...], new.mean[...]], [2.6, 2, 1.9, 1])
