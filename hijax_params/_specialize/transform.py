"""`specialize`: it reads a function's arguments as structures, traces the function, and runs the interpreter on it.

A *box* is a framework's mutable variable, such as an NNX statistic. An assignment to one reaches the caller.
"""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, TypeVar, cast

import jax

from .._jax.types import T
from .._param import Derived, Param, rules_of
from .._trees.frameworks import box_for
from .._trees.sites import Site, Sites
from . import derivatives, report
from .default_axes import check_default_axes
from .interpreter import Program, Slot, Tracked, computed, type_of, untracked
from .structure import dense
from .weights import StructureReader

Result_co = TypeVar("Result_co", covariant=True)


class Specialized(Protocol[Result_co]):
    def __call__(self, *args: object, **kwargs: object) -> Result_co: ...

    def explain(self, *args: object, **kwargs: object) -> None:
        """Print, by path, what is made cheap for these arguments, and what is computed densely at which operation."""


def specialize(fn: Callable[..., T]) -> Specialized[T]:
    """Return `fn` on unwrapped arguments, rewritten so that its time and memory follow what trains.

    `fn` sees plain arrays, and is traced as under `jit`. Nothing dense is built or differentiated for an adapter, a
    quantized weight, a compact table or the held layers of a stack. Whatever has no rule is computed densely, and is
    still right. Differentiate the result, as in `jax.grad(hp.specialize(loss))`. If `fn` itself differentiates a weight
    that has rules, it is called on the arguments as they are, so the rules hold and nothing is saved.

    These get the dense weight:

    - a custom derivative, a Pallas kernel, or a `jit` with its own shardings;
    - a reshape that merges an adapter's inputs with its outputs, and a grouped convolution with an adapter;
    - a lookup of whole matrices, such as `experts[ids]`, for the matrices that it picks;
    - any arithmetic on a weight in float16;
    - a Param with a dynamic mask or ref storage, a frozen one with a hook, and a compact one with your own hook or
      constraint.

    Every weight is dense if a custom derivative closes over a value that `fn` computed, so pass that value to it as an
    argument. If a differentiated loop calls the model many times, put the loop inside `fn`, as jax 0.12 otherwise keeps
    a copy of each weight for each iteration. `jax.experimental.jet` raises on a product with a frozen weight. If
    `jax.tree.map` has made a compact table's unused entries infinite, as `1 / w` does, a product may give NaN.

    Args:
        fn: a function of any trees. Only the weights in its arguments are specialized, and not those it closes over.

    Returns:
        The rewritten function. Its `.explain(*args)` prints what became of each weight, and computes nothing, so
        shapes will do for arrays.

    Warns:
        UserWarning: if an operation without a rule gets an adapted weight in 16 bits, which rounds its change.

    >>> params = hp.lora({"w": jnp.ones((4, 3))}, "w", rank=2, key=jax.random.key(0))
    >>> loss = hp.specialize(lambda params, x: jnp.sum(x @ params["w"]))
    >>> print(loss(params, jnp.ones(4)))
    12.0
    >>> loss.explain(params, jnp.ones(4))
    w  adapter; cheap in dot_general
    """
    if not callable(fn):
        raise TypeError(
            f"specialize takes a function, but got a {type(fn).__name__}. Write hp.specialize(loss)(params, batch)."
        )

    @functools.wraps(fn, updated=())
    def specialized(*args: object, **kwargs: object) -> T:
        with report.recording() as outcomes:
            result, changes = _run(fn, args, kwargs)
        if message := report.rounding_warning(outcomes):
            warnings.warn(message, stacklevel=2)
        for site, plain in changes.items():
            box_for(site.node).assign(site.node, plain)  # type: ignore[union-attr]
        return result

    def explain(*args: object, **kwargs: object) -> None:
        leaves, treedef = jax.tree.flatten((args, kwargs))

        def run(arrays: dict[int, jax.Array]) -> None:
            _run(fn, *treedef.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves)))

        with report.recording() as outcomes:
            jax.eval_shape(run, {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)})
        print(report.text(outcomes))

    specialized.explain = explain  # type: ignore[attr-defined]
    return cast(Specialized[T], specialized)


def _ruled(sites: Sites[object]) -> list[Site]:
    """The Params and Derived of a tree, each at the first of its places."""
    first: dict[Hashable, Site] = {}
    for site in sites.weights:
        if isinstance(site.leaf, Param | Derived):
            first.setdefault(site.view, site)
    return list(first.values())


def _plain(site: Site) -> object | None:
    """A copy of the box at `site` that holds ordinary arrays, or None if there is no box."""
    box = None if site.is_parameter else box_for(site.node)
    return box and box.plain(site.node)


def _is_same(box: object, other: object) -> bool:
    leaves, other_leaves = jax.tree.leaves(box), jax.tree.leaves(other)
    return len(leaves) == len(other_leaves) and all(map(operator.is_, leaves, other_leaves))


def _run(fn: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[T, dict[Site, object]]:
    """The result, and what has become of each box that `fn` has assigned to."""
    trees = {str(name): Sites(arg) for name, arg in [*enumerate(args), *kwargs.items()]}
    weights: dict[Site, Slot] = {}
    boxes: dict[int, tuple[Site, object]] = {}  # by identity, with their plain copies
    for name, sites in trees.items():
        reader = StructureReader(sites, name)
        weights |= {site: reader.value(site) for site in _ruled(sites)}
        boxes |= {site.identity: (site, plain) for site in sites.all if (plain := _plain(site)) is not None}

    def on_arrays(*arrays: jax.Array) -> tuple[T, dict[int, object]]:
        values = dict(zip(weights, arrays, strict=True))
        # A box refuses an assignment from a trace that it was not made in, so `fn` gets new ones.
        new = {identity: jax.tree.map(lambda leaf: leaf, plain) for identity, (_, plain) in boxes.items()}

        def unwrapped(name: str) -> object:
            tree = trees[name].map(values.__getitem__, _ruled(trees[name]), as_view=True)
            if not new:
                return tree
            view = Sites(tree)
            return view.unflatten(new.get(site.identity, site.node) for site in view.all)

        result = fn(*(unwrapped(str(i)) for i in range(len(args))), **{name: unwrapped(name) for name in kwargs})
        return result, {identity: box for identity, box in new.items() if not _is_same(box, boxes[identity][1])}

    program = Program(on_arrays, list(weights.values()))
    types, has_rules = list(map(type_of, weights.values())), [_has_rules(site.leaf) for site in weights]
    if reason := derivatives.weight_derivative(program.jaxpr, on_arrays, types, has_rules):
        _report_dense(weights, f"{reason}; put jax.grad outside hp.specialize")
        return fn(*args, **kwargs), {}
    check_default_axes(program.body, dict(enumerate(x for x, slot in weights.items() if isinstance(slot, Tracked))))
    if equation := derivatives.stale_closure(program):
        program = Program(on_arrays, list(weights.values()), as_constants=True)
        equation = derivatives.stale_closure(program)
    if equation:
        _report_dense(weights, f"the custom derivative {report.where(equation)} closes over a computed value")
        with report.muted():
            result, changes = on_arrays(*(dense(untracked(slot)) for slot in weights.values()))
    else:
        result, changes = program.run(computed)
    return result, {boxes[identity][0]: box for identity, box in changes.items()}


def _has_rules(weight: Param | Derived) -> bool:
    if isinstance(weight, Derived):
        return True
    options = rules_of(weight).mask or weight.mask, weight.hook, weight.constraint, weight.bounds
    return weight.frozen is not False or any(option is not None for option in options)


def _report_dense(weights: Mapping[Site, Slot], reason: str) -> None:
    for slot in weights.values():
        if isinstance(slot, Tracked):
            report.not_rewritten(slot.path, reason)
            report.merged(slot.path, slot.structure, type_of(slot).dtype, None)
