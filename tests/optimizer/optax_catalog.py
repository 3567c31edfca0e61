"""Every transformation of `optax` and `optax.contrib`, found by inspection, and a way to step with each.

One that a new optax adds is swept without an edit here, or fails the collection if it needs an unknown argument.
"""

import inspect
import warnings

import jax
import jax.numpy as jnp
import optax
from helpers import IS_LONG

ADAMW = optax.adamw(0.1, weight_decay=0.1)


def _matrices(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)


def _muon_axes(tree):
    return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), tree)


# By the name of a parameter that has no default. Periods are 2 steps long.
_ARGUMENTS = {
    **dict.fromkeys(["base_optimizer", "fast_optimizer", "inner", "opt", "optimizer", "tx"], ADAMW),
    **dict.fromkeys(["clipping", "eta", "gamma", "learning_rate", "noise_multiplier", "step_size"], 0.1),
    **dict.fromkeys(["decay", "slow_step_size"], 0.5),
    **dict.fromkeys(["l2_norm_clip", "max_delta", "max_norm", "threshold"], 1.0),
    **dict.fromkeys(["every_k_schedule", "max_consecutive_errors", "sync_period"], 2),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps"], 5),
    "adv_optimizer": optax.sgd(0.01),
    "f": lambda updates, params: updates,
    "freeze_mask": lambda tree: jax.tree.map(lambda x: x.ndim == 1, tree),
    "mask": _matrices,
    "measure": optax.tree.norm,
    "measure_name": "norm",
    "measures": {},  # each one would change the structure of the state, which a scan refuses
    "param_labels": _matrices,
    "should_transform_fn": lambda step: step % 2 == 0,
    "step_size_fn": lambda step: -0.1 / (1 + step),
    "transforms": {True: ADAMW, False: optax.sgd(0.1)},
}
_OPTIONS = {"key": 0, "k": 2, "init_step": ("learning_rate", 0.1), "learning_rate": 0.1}  # these replace defaults
_RECIPES = {
    "chain": lambda f: f(optax.centralize(), optax.zero_nans(), ADAMW, optax.keep_params_nonnegative()),
    "named_chain": lambda f: f(("clip", optax.adaptive_grad_clip(0.1)), ("adamw", ADAMW), ("ema", optax.ema(0.5))),
    "inject_hyperparams": lambda f: f(optax.adamw)(0.1),
    "inject_stateful_hyperparams": lambda f: f(optax.adamw)(0.1),
    "lbfgs": lambda f: f(),
    "mechanize": lambda f: f(optax.sgd(0.1), weight_decay=0.0),
    "scale_by_backtracking_linesearch": lambda f: optax.chain(optax.sgd(1.0), f(5)),
    "scale_by_muon": lambda f: optax.masked(f(weight_dimension_numbers=_muon_axes), _matrices),
    "scale_by_zoom_linesearch": lambda f: optax.chain(optax.sgd(1.0), f(5)),
    "selective_transform": lambda f: f(ADAMW, freeze_mask=False),
}
# These return nothing that gives updates, though their annotations do not say so.
_HELPERS = """
    hutchinson_estimator_diag_hessian matrix_inverse_pth_root schedule_free_eval_params update_infinity_moment
    update_moment update_moment_per_elem_norm measure_with_ema
""".split()  # noqa: SIM905


def _made(name, factory):
    parameters = inspect.signature(factory).parameters.values()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if name in _RECIPES:
            return _RECIPES[name](factory)
        required = {p.name: _ARGUMENTS[p.name] for p in parameters if p.default is p.empty}
        return factory(**{p.name: _OPTIONS[p.name] for p in parameters if p.name in _OPTIONS} | required)


def _is_factory(name, f):
    if inspect.isclass(f):
        return inspect.isfunction(getattr(f, "init", None)) and inspect.isfunction(getattr(f, "update", None))
    if not inspect.isfunction(f) or name.startswith("_") or name in _HELPERS:
        return False
    returned = inspect.signature(f).return_annotation
    return returned is inspect.Signature.empty or "GradientTransformation" in str(returned)


TRANSFORMATIONS = {
    name: _made(name, f)
    for module in (optax, optax.contrib)
    for name, f in vars(module).items()
    if _is_factory(name, f) and not name.startswith("WrappedSchedule")
}
TRANSFORMATIONS["sam opaque"] = optax.contrib.sam(ADAMW, optax.sgd(0.01), opaque_mode=True)


def paired(name, params):
    return optax.LookaheadParams.init_synced(params) if name == "lookahead" else params


def fast(params):
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def _kinds_of_state(name):
    """The classes in the state, and whether it has a leaf that belongs to no parameter."""
    state = jax.eval_shape(lambda w: TRANSFORMATIONS[name].init(paired(name, {"weight": w})), jnp.ones((2, 3)))

    def classes(treedef):
        own = {treedef.node_data()[0]} if treedef.node_data() else set()
        return own.union(*map(classes, treedef.children()))

    is_shared = any("weight" not in jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(state))
    return frozenset(classes(jax.tree.structure(state)) - {tuple, dict, optax.EmptyState}), is_shared


KINDS = {name: _kinds_of_state(name) for name in TRANSFORMATIONS}


def covering(names):
    """As few of `names` as have each class of state among them. `make test-long` takes them all."""
    names, chosen = list(names), []
    missing = set().union(*(KINDS[name][0] for name in names))
    while missing and not IS_LONG:
        chosen.append(max(names, key=lambda name: (len(KINDS[name][0] & missing), -len(KINDS[name][0]))))
        missing -= KINDS[chosen[-1]][0]
    return sorted(chosen or names)


def stepped(name, tx, loss, params, state, steps, restrict=lambda updates: updates):
    """`(params, state)` after some steps, in which `tx` gets the extra arguments that it needs."""

    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(fast(params))
        extra = {}
        if isinstance(TRANSFORMATIONS[name], optax.GradientTransformationExtraArgs):
            extra = {"value": value} if any(word in name for word in ("polyak", "momo", "plateau")) else {}
            extra |= {"value": value, "grad": grads, "value_fn": loss} if "search" in name or name == "lbfgs" else {}
            extra |= {"obj_fn": loss} if name == "sophia" else {}
            extra |= {"grad_fn": lambda params, _: jax.grad(loss)(params)} if name == "sam opaque" else {}
        if name in ("dpsgd", "differentially_private_aggregate"):
            grads = jax.tree.map(lambda g: jnp.stack([g, 2 * g]), grads)
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, restrict(updates)), state), None

    return jax.lax.scan(step, (params, state), length=steps)[0]
