"""`jit`: a compiled function that leaves out of its program each result that is one of its arguments.

The program takes and returns flat lists of arrays. It is chosen by the tree structure of the arguments alone, which is
cheap. JAX traces it again for new shapes or settings, and it then checks that its plan still holds.

Only arrays are handed back. Params and all other nodes are built anew, as by `jax.jit`: they can be assigned to, and an
assignment to the result must not reach the argument.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from .._jax import private
from .._jax.tracing import Tracer
from .._jax.types import T
from .._storage.hitype import unbox
from .forwarding import forwarded

Args = ParamSpec("Args")
Result_co = TypeVar("Result_co", covariant=True)

_OF_THE_PROGRAM = ("compiler_options", "keep_unused", "inline")
_ARRAYS = frozenset({private.find("ArrayImpl")})  # for a quick test of many leaves


class Jitted(Protocol[Args, Result_co]):
    trace: Callable[..., jax.stages.Traced]
    lower: Callable[..., jax.stages.Lowered]
    eval_shape: Callable[..., Any]
    clear_cache: Callable[[], None]

    def __call__(self, *args: Args.args, **kwargs: Args.kwargs) -> Result_co: ...


@overload
def jit(fn: Callable[Args, T], /, **options: Any) -> Jitted[Args, T]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[Args, T]], Jitted[Args, T]]: ...
def jit(fn: Callable[..., T] | None = None, /, **options: Any) -> object:
    """`jax.jit`, except that an array which comes back unchanged is handed back as it is.

    Such an array is not copied, is no output of the compiled program, and is not consumed by donation. In a training
    step, that is each frozen weight. What is unchanged is read from the program and never from a flag, so a frozen
    leaf that the step assigns to comes back changed.

    The result shares those arrays with the arguments. If you later donate one of the two trees to `jax.jit`, the other
    loses them too.

    Args:
        fn: the function to compile. Leave it out to get a decorator, as in `@hp.jit(donate_argnums=(0, 1))`.
        **options: those of `jax.jit`.

    Returns:
        The compiled function, with `trace`, `lower`, `eval_shape` and `clear_cache`. What `lower(...).compile()`
        gives is called like `fn`. Its text, costs and shardings are those of the program, which has flat lists of
        arrays for arguments and results.

    >>> params = hp.freeze({"base": jnp.ones(1000), "head": jnp.ones(2)}, "base")
    >>> tx = hp.optimizer(optax.sgd(0.5))
    >>> @hp.jit
    ... def step(params, state):
    ...     grads = jax.grad(lambda p: p["base"].mean() * p["head"].sum())(params)
    ...     updates, state = tx.update(grads, state, params)
    ...     return optax.apply_updates(params, updates), state
    >>> new, _ = step(params, tx.init(params))
    >>> print(new["head"], new["base"].raw is params["base"].raw)
    [0.5 0.5] True
    """
    if fn is None:
        return functools.partial(jit, **options)
    if options.get("device") or options.get("backend"):  # deprecated, and they move every result
        return jax.jit(fn, **options)
    function = _Function(fn, options)

    @functools.wraps(fn, updated=())
    def jitted(*args: object, **kwargs: object) -> T:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function.whole(*args, **kwargs)
        return function.with_program(_Program.run, args, kwargs)

    def trace(*args: object, **kwargs: object) -> _Stage:
        return function.with_program(_Program.trace, args, kwargs)

    def lower(*args: object, **kwargs: object) -> _Stage:
        return trace(*args, **kwargs).lower()

    vars(jitted).update(trace=trace, lower=lower, eval_shape=function.whole.eval_shape, clear_cache=function.clear)
    return jitted


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A static argument, as a part of the tree structure. JAX tells 1 from 1.0 and True by `kind`."""

    value: Hashable
    kind: type


@dataclasses.dataclass(frozen=True)
class _Plan:
    in_tree: PyTreeDef  # without the static arguments
    out_tree: PyTreeDef
    sources: tuple[int | None, ...]  # for each leaf of the result, the position of the leaf that is handed back for it
    donated: tuple[int, ...]


class _OtherPlanError(Exception):
    """Ends the trace of a program whose plan does not hold for these shapes, dtypes or settings."""


class _Function:
    """A user's function with its programs. `whole` is the function under plain `jax.jit`, which traces it only once."""

    def __init__(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.name, self.options = getattr(fn, "__name__", type(fn).__name__), options
        self.whole = jax.jit(fn, **{name: x for name, x in options.items() if name not in _OF_THE_PROGRAM})
        self._positions, self._names = _static_arguments(fn, options)
        self._programs: dict[Hashable, _Program] = {}  # by the tree structure and the plan
        self._latest: dict[Hashable, _Program] = {}  # by the tree structure and which leaves are traced

    def clear(self) -> None:
        self._programs.clear()
        self._latest.clear()
        self.whole.clear_cache()

    def flatten(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[list[Any], PyTreeDef]:
        if self._positions or self._names:
            static = {i + len(args) if i < 0 else i for i in self._positions}
            args = tuple(_Static(x, type(x)) if i in static else x for i, x in enumerate(args))
            kwargs = {name: _Static(x, type(x)) if name in self._names else x for name, x in kwargs.items()}
        return jax.tree_util.default_registry.flatten((args, kwargs))

    def with_program(self, action: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> T:
        leaves, in_tree = self.flatten(args, kwargs)
        traced: frozenset[int] = frozenset()
        if not _ARRAYS.issuperset(map(type, leaves)):
            leaves = list(map(unbox, leaves))
            traced = frozenset(i for i, leaf in enumerate(leaves) if isinstance(leaf, Tracer))
        if program := self._latest.get((in_tree, traced)):
            try:
                return action(program, leaves)
            except _OtherPlanError:
                pass
        key = in_tree, traced, self.plan(args, kwargs, traced)
        if key not in self._programs:
            self._programs[key] = _Program(self, *key)
        program = self._latest[in_tree, traced] = self._programs[key]
        return action(program, leaves)

    def plan(self, args: Sequence[object], kwargs: Mapping[str, object], traced: frozenset[int]) -> _Plan:
        """The leaves at `traced` are never handed back, as `hold` and `stop_gradient` change their derivatives."""
        stage = self.whole.trace(*args, **kwargs)
        in_tree = jax.tree.structure(stage.args_info)
        captured = len(stage.jaxpr.in_avals) - in_tree.num_leaves  # tracers that the function closes over
        free = set(range(in_tree.num_leaves)) - traced
        sources = []
        for position in forwarded(stage.jaxpr.jaxpr, stage.jaxpr.consts):
            source = None if position is None or position - captured not in free else position - captured
            sources.append(source)
            free.discard(source)  # a second use is a copy, since one buffer cannot be donated twice
        return _Plan(in_tree, stage.out_tree, tuple(sources), tuple(sorted(set(stage.donate_argnums) - set(sources))))


def _static_arguments(fn: Callable[..., object], options: Mapping[str, Any]) -> tuple[set[int], set[str]]:
    """The positions and the names of the static arguments. As in JAX, either is inferred if only the other is given."""
    positions, names = options.get("static_argnums"), options.get("static_argnames")
    given = {positions} if isinstance(positions, int) else set(positions or ())
    named = {names} if isinstance(names, str) else set(names or ())
    if (positions is None) == (names is None):
        return given, named
    try:
        parameters = enumerate(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return given, named
    both = {i: x.name for i, x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD and (i in given or x.name in named)}
    return given | set(both), named | set(both.values())


def _plain(tree: Any) -> Any:
    return tree.value if isinstance(tree, _Static) else tree


def _each_leaf(prefix: object, treedef: PyTreeDef) -> list[Any]:
    """The sharding of each leaf, or None, from the prefix of a tree that an option of `jax.jit` is."""
    shardings, outline = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
    subtrees = outline.flatten_up_to(treedef.unflatten(range(treedef.num_leaves)))
    return [x for x, subtree in zip(shardings, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


class _Program:
    """The compiled function for one tree structure and one plan."""

    def __init__(self, function: _Function, in_tree: PyTreeDef, traced: frozenset[int], plan: _Plan) -> None:
        self.plan = plan
        computed = [i for i, source in enumerate(plan.sources) if source is None]
        self._sources = [source for source in plan.sources if source is not None]
        places = [*computed, *(i for i, source in enumerate(plan.sources) if source is not None)]
        self._in_order = _getter(sorted(range(len(places)), key=places.__getitem__))
        self._unchanged = _getter(self._sources)

        def program(*leaves: jax.Array) -> list[jax.Array]:
            args, kwargs = in_tree.unflatten(leaves)
            args, kwargs = list(map(_plain, args)), {name: _plain(x) for name, x in kwargs.items()}
            if function.plan(args, kwargs, traced) != plan:
                raise _OtherPlanError
            results = jax.tree.leaves(function.whole(*args, **kwargs))
            return [unbox(results[i]) for i in computed]

        options = {name: x for name, x in function.options.items() if name in _OF_THE_PROGRAM}
        self._shardings: list[Any] = [None] * len(self._sources)  # those that the options ask for
        if (given := function.options.get("in_shardings")) is not None:
            given = tuple(given) if isinstance(given, list) else given
            options["in_shardings"] = _each_leaf(given, plan.in_tree.children()[0])
            self._shardings = list(self._unchanged(options["in_shardings"]))
        if (given := function.options.get("out_shardings")) is not None:
            shardings = _each_leaf(given, plan.out_tree)
            options["out_shardings"] = [shardings[i] for i in computed]
            pairs = zip(places[len(computed) :], self._shardings, strict=True)
            self._shardings = [before if shardings[i] is None else shardings[i] for i, before in pairs]
        self._has_shardings = any(x is not None for x in self._shardings)
        program.__name__ = program.__qualname__ = function.name
        self._jitted = jax.jit(program, donate_argnums=plan.donated, **options)

    def run(self, leaves: list[Any]) -> Any:
        return self.result(self._jitted(*leaves), leaves)

    def trace(self, leaves: list[Any]) -> _Stage:
        return _Stage(self, self._jitted.trace(*leaves))

    def result(self, computed: list[jax.Array], leaves: list[Any]) -> Any:
        unchanged = self._unchanged(leaves)
        if not _ARRAYS.issuperset(map(type, unchanged)):  # NumPy's arrays can be assigned to, so they are copied
            unchanged = [x if isinstance(x, jax.Array) else jnp.array(x) for x in unchanged]
        mesh = _mesh_of(computed[0]) if computed else None
        if self._has_shardings or mesh is not None:
            unchanged = [_placed(x, to, mesh) for x, to in zip(unchanged, self._shardings, strict=True)]
        return self.plan.out_tree.unflatten(self._in_order([*computed, *unchanged]))


def _getter(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`operator.itemgetter`, which gives no tuple for fewer than two positions."""
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda items: [items[i] for i in positions]


def _mesh_of(x: object) -> jax.sharding.Mesh | None:
    sharding = x.sharding if isinstance(x, jax.Array) and not isinstance(x, Tracer) else None
    return cast(jax.sharding.Mesh, sharding.mesh) if isinstance(sharding, NamedSharding) else None


def _placed(x: jax.Array, sharding: Any, mesh: jax.sharding.Mesh | None) -> jax.Array:
    """`x` where `jax.jit` would return it. An array that stayed on one device would be sent to all at each call."""
    if sharding is None:
        return x if mesh is None or x.committed else jax.device_put(x, NamedSharding(mesh, PartitionSpec()))
    return x if x.sharding == sharding else jax.device_put(x, sharding)


class _Stage:
    """One of `jax.stages` for a program. Once it is compiled, it takes and returns the function's own trees."""

    def __init__(self, program: _Program, stage: Any) -> None:
        self._program, self._stage = program, stage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, **options: Any) -> _Stage:
        return _Stage(self._program, self._stage.lower(**options))

    def compile(self, *args: Any, **options: Any) -> _Stage:
        return _Stage(self._program, self._stage.compile(*args, **options))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """As in JAX, the static arguments are left out."""
        leaves, in_tree = jax.tree_util.default_registry.flatten((args, kwargs))
        if in_tree != self._program.plan.in_tree:
            raise TypeError(
                f"this function was compiled for arguments with the structure {self._program.plan.in_tree}, but got "
                f"{in_tree}. Leave out the static arguments, and compile it again if a flag or a mask has changed."
            )
        leaves = leaves if _ARRAYS.issuperset(map(type, leaves)) else list(map(unbox, leaves))
        return self._program.result(self._stage(*leaves), leaves)
