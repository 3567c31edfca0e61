"""`get_params` and `set_params`: a module's parameters as a dict, inside `apply`."""

from __future__ import annotations

from collections.abc import Mapping

import haiku as hk
import jax
import jax.numpy as jnp

from .._jax.arraylike import read
from .._param import Param, checked, in_dtype, pattern_of, raw_for, rules_of
from .._trees import paths as _paths
from .._trees.sites import Sites
from ._flat_params import FlatParams, Leaf, as_param, by_path, with_raw
from ._init_record import InitRecord
from ._run import Run, writer
from ._slots import Slots


def get_params(module: hk.Module | str, *, parts: bool = False) -> dict[str, jax.Array]:
    """Inside a transformed function: the present values of a module's parameters, after any `train` or `set_params`.

    The keys are paths from the module on, such as "w" and "~/linear_0/b", so two modules that were built alike give
    trees that match. During `init`, call the module first. `set_params` has an example.

    Args:
        module: a module or its full name. Its parameters are those that lie below that name.
        parts: give the parts of a Derived, such as "w/a", in the place of its value. `set_params` takes those.

    Returns:
        Plain arrays by path, in the dtypes of the parameters whatever the mixed-precision policy.
    """
    run = Run.current()
    is_ours = run is not None and not hk.running_init() and run.is_innermost()
    training = run.training if run and (is_ours or hk.running_init()) else None
    flat = training.flat if training else FlatParams(run.params or {} if run and is_ours else hk.get_params())
    prefix, paths = _paths_in(module, flat)
    slots = training if isinstance(training, Slots) else None
    if isinstance(training, InitRecord):
        training.note_reads(paths)
    if parts:
        leaves = {part: leaf for path in paths for part, leaf in flat.parts(path).items()}
        values = {path: read(leaf) for path, leaf in _present(leaves, slots).items()}
    else:
        given = by_path(hk.get_params()) if is_ours else flat.values(paths, {})  # our apply has read them
        values = {path: slots.value(path) if slots and slots.serves(path) else given[path] for path in paths}
    return {path.removeprefix(prefix): value for path, value in values.items()}


def set_params(
    module: hk.Module | str, values: Mapping[str, object], *, held: bool = False, during_init: bool = False
) -> None:
    """Inside a transformed function: give some or all of a module's parameters new values, as `train` does.

    Every later `hk.get_parameter` sees them, and the caller of `apply` gets them with `take_params`. As with `train`,
    held entries do not move, values are projected into their bounds, and `init` changes nothing. To use it in
    `hk.scan` or `hk.cond`, call it in `init` too.

    Args:
        module: a module or its full name.
        values: by path from the module on, as `get_params` gives them. For a Derived give its parts, and for a tie
            write the target.
        held: write frozen and masked entries too.
        during_init: write during `init` too, to start one module as a copy of another.

    >>> import haiku as hk
    >>> from hijax_params.haiku import take_params, transform_with_state
    >>> def follow():
    ...     online, target = hk.Bias(b_init=jnp.ones, name="online"), hk.Bias(name="target")
    ...     online(target(jnp.ones((1, 1))))
    ...     set_params(target, optax.incremental_update(get_params(online), get_params(target), 0.25))
    >>> model = transform_with_state(follow)
    >>> params, state = model.init(None)
    >>> print(take_params(params, model.apply(params, state, None)[1])[0]["target"]["b"])
    [0.25]
    """
    training, run = writer("set_params"), Run.current()
    if isinstance(training, Slots) and run is not None and not run.is_innermost():
        raise ValueError("set_params cannot write inside hk.lift or hk.layer_stack, whose parameters are not its own.")
    flat = training.flat
    prefix, paths = _paths_in(module, flat)
    leaves = {part: leaf for path in paths for part, leaf in flat.parts(path).items()}
    given = {prefix + site.path: site.leaf for site in Sites(values).all}
    if not (isinstance(values, Mapping) and given):
        raise TypeError(f"set_params takes a dict by path, as get_params gives, but got {values!r:.80}.")
    for path in sorted(given.keys() - leaves.keys()):
        if path in paths:
            raise ValueError(
                f"{path!r} is computed from other parameters, so set_params cannot write it. Write those: "
                "get_params(module, parts=True) gives the parts of a Derived."
            )
        near = _paths.nearest(path.removeprefix(prefix), [known.removeprefix(prefix) for known in leaves])
        raise ValueError(f"the module {prefix[:-1]!r} has no parameter {path.removeprefix(prefix)!r}. {near}")

    raws = {}
    for path, leaf in _present({path: leaves[path] for path in given}, training).items():
        with _paths.at(path):
            raws[path] = _new_raw(as_param(leaf), given[path], held)
    if isinstance(training, InitRecord):
        training.note_writes([path for path in paths if not given.keys().isdisjoint(flat.parts(path))])
        training.start_at(raws if during_init else {})
    else:
        writable = flat.changeable(paths)
        training.write({path: raw for path, raw in raws.items() if held or path in writable})


def _paths_in(module: hk.Module | str, flat: FlatParams) -> tuple[str, list[str]]:
    """What the paths of a module's parameters start with, and those paths."""
    if not isinstance(module, hk.Module | str):
        raise TypeError(f"expected an hk.Module or its full name, but got {module!r:.80}.")
    name = module if isinstance(module, str) else module.module_name
    paths = sorted(path for path in flat.nodes if path.startswith(f"{name}/"))
    if not paths:
        raise ValueError(
            f"no parameter lies below {name!r}. During init, call the module first. The layers of an hk.Sequential do "
            'not lie in it: build them under hk.name_scope("name"), and pass that name.'
        )
    return f"{name}/", paths


def _present(leaves: Mapping[str, Leaf], training: InitRecord | Slots | None) -> dict[str, Leaf]:
    """`leaves`, with the numbers that have been written to them so far."""
    raws = training.raws(leaves) if isinstance(training, Slots) else {}
    return {path: with_raw(leaf, raws[path]) if path in raws else leaf for path, leaf in leaves.items()}


def _new_raw(param: Param, value: jax.Array, held: bool) -> jax.Array:
    if jnp.shape(value) != param.shape:
        raise ValueError(f"set_params got the shape {jnp.shape(value)}, but the parameter has the shape {param.shape}.")
    value, rules = in_dtype(read(value), param.dtype), rules_of(param)
    if rules.bounds is None:
        raw = raw_for(value, rules, is_saved=True)
    else:  # an average of two numbers inside the bounds can be outside them by rounding
        ends = map(jnp.asarray, rules.bounds.ends(value))  # each use of a NumPy array would be a constant of its own
        raw = jnp.clip(value, *(jax.lax.broadcast_to_rank(end, value.ndim) for end in ends))
    if held or (trainable := pattern_of(checked(param))) is None:
        return raw
    return checked(param.replace(raw=jnp.where(trainable, raw, param.raw))).raw
