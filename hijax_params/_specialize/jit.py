"""`jit`: a compiled function that leaves out of its program each result that is one of its arguments.

A *plan* says which results those are. A *program* is the compiled function for one plan, on flat lists of arrays. It is
chosen by the tree structure of the arguments alone, which is cheap. When JAX traces it again for new shapes or
settings, it checks that its plan still holds.

Only arrays are handed back. Params and all other nodes are built anew, as by `jax.jit`: they can be assigned to, and an
assignment to the result must not reach the argument.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from .._jax import private
from .._jax.tracing import Tracer
from .._jax.types import T
from .forwarding import forwarded

Args = ParamSpec("Args")
Result_co = TypeVar("Result_co", covariant=True)

_OF_THE_PROGRAM = ("compiler_options", "keep_unused", "inline")
_ARRAYS = frozenset({private.find("ArrayImpl")})  # for a quick test of many leaves

# The registry of `jax.jit`'s own calls. It gives a Param's stored leaves without running Python, but opens PRNG keys.
_REGISTRY = private.find("dispatch_registry") or jax.tree_util.default_registry

Call = tuple[tuple[Any, ...], dict[str, Any]]  # positional and keyword arguments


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
        return function.with_program(_Program.run, (args, kwargs))

    def trace(*args: object, **kwargs: object) -> _Stage:
        return function.with_program(_Program.trace, (args, kwargs))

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


class _Selection:
    """The arguments that a pair of options names, such as `static_argnums` and `static_argnames`.

    As in JAX, either is inferred from the signature if only the other is given.
    """

    def __init__(self, fn: Callable[..., object], options: Mapping[str, Any], kind: str) -> None:
        positions, names = options.get(f"{kind}_argnums"), options.get(f"{kind}_argnames")
        self._positions = {positions} if isinstance(positions, int | np.integer) else set(positions or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        if (positions is None) != (names is None):
            with contextlib.suppress(TypeError, ValueError):  # it has no signature
                for i, x in enumerate(inspect.signature(fn).parameters.values()):
                    if x.kind is x.POSITIONAL_OR_KEYWORD and (i in self._positions or x.name in self._names):
                        self._positions.add(i)
                        self._names.add(x.name)

    def map(self, function: Callable[[Any], object], call: Call) -> Call:
        if not (self._positions or self._names):
            return call
        args, kwargs = call
        positions = {i + len(args) if i < 0 else i for i in self._positions}
        args = tuple(function(x) if i in positions else x for i, x in enumerate(args))
        return args, {name: function(x) if name in self._names else x for name, x in kwargs.items()}


def _flatten(tree: object) -> tuple[list[Any], PyTreeDef]:
    """With each PRNG key as one leaf, as in a jaxpr."""
    return _REGISTRY.flatten(tree, lambda x: isinstance(x, jax.Array))


def _for_each_leaf(prefix: object, treedef: PyTreeDef) -> list[Any]:
    """What an option of `jax.jit`, which is a prefix of a tree, says of each leaf."""

    def counts(outline: PyTreeDef, whole: PyTreeDef) -> list[int]:
        if outline.node_data() is None:
            return [whole.num_leaves]
        return [count for pair in zip(outline.children(), whole.children(), strict=True) for count in counts(*pair)]

    values, outline = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
    return [value for value, count in zip(values, counts(outline, treedef), strict=True) for _ in range(count)]


@dataclasses.dataclass(frozen=True)
class _Plan:
    out_tree: PyTreeDef
    sources: tuple[int | None, ...]  # for each leaf of the result, the position of the leaf that is handed back for it


class _OtherPlanError(Exception):
    """Ends the trace of a program whose plan does not hold for these shapes, dtypes or settings."""


class _Function:
    """A user's function with its programs. `whole` is the function under plain `jax.jit`, which traces it only once."""

    def __init__(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.name, self.options = getattr(fn, "__name__", type(fn).__name__), options
        self.whole = jax.jit(fn, **{name: x for name, x in options.items() if name not in _OF_THE_PROGRAM})
        self.static, self.donated = _Selection(fn, options, "static"), _Selection(fn, options, "donate")
        self._programs: dict[Hashable, _Program] = {}  # by the tree structure, the traced leaves and the plan
        self._latest: dict[Hashable, _Program] = {}  # by the first two

    def clear(self) -> None:
        self._programs.clear()
        self._latest.clear()
        self.whole.clear_cache()  # type: ignore[attr-defined]

    def with_program(self, action: Callable[[_Program, list[Any]], T], call: Call) -> T:
        marked = self.static.map(lambda x: _Static(x, type(x)), call)
        leaves, structure = _REGISTRY.flatten(marked)
        traced: frozenset[int] = frozenset()
        if not _ARRAYS.issuperset(map(type, leaves)):
            traced = frozenset(i for i, leaf in enumerate(leaves) if isinstance(leaf, Tracer))
        if program := self._latest.get((structure, traced)):
            try:
                return action(program, program.in_tree.flatten_up_to(marked) if program.has_keys else leaves)
            except _OtherPlanError:
                pass
        key = structure, traced, self.plan(call, len(leaves), traced)
        if key not in self._programs:
            self._programs[key] = _Program(self, marked, *key)
        program = self._latest[structure, traced] = self._programs[key]
        return action(program, _flatten(marked)[0])

    def plan(self, call: Call, count: int, traced: frozenset[int]) -> _Plan:
        """Of the `count` leaves, the tracers at `traced` are not handed back: `hold` changes their derivatives."""
        stage = self.whole.trace(*call[0], **call[1])
        captured = len(stage.jaxpr.in_avals) - count  # tracers that the function closes over come first
        free, sources = set(range(count)) - traced, []
        for position in forwarded(stage.jaxpr.jaxpr, stage.jaxpr.consts):
            sources.append(None if position is None or position - captured not in free else position - captured)
            free.discard(sources[-1])  # a second use is a copy, since one buffer cannot be donated twice
        return _Plan(stage.out_tree, tuple(sources))


class _Program:
    """The compiled function for one tree structure and one plan."""

    def __init__(
        self, function: _Function, marked: Call, structure: PyTreeDef, traced: frozenset[int], plan: _Plan
    ) -> None:
        self.in_tree = in_tree = _flatten(marked)[1]
        self.has_keys = in_tree != structure
        args, kwargs = marked
        dynamic_args = tuple(x for x in args if not isinstance(x, _Static))
        self.dynamic_tree = _flatten((dynamic_args, {k: x for k, x in kwargs.items() if not isinstance(x, _Static)}))[1]
        self._out_tree, self._quick_out_tree = plan.out_tree, None

        computed = [i for i, source in enumerate(plan.sources) if source is None]
        unchanged = {i: source for i, source in enumerate(plan.sources) if source is not None}
        self._unchanged = _getter(list(unchanged.values()))
        self._in_order = _getter(np.argsort([*computed, *unchanged]).tolist())

        def program(*leaves: jax.Array) -> list[jax.Array]:
            call = function.static.map(operator.attrgetter("value"), in_tree.unflatten(leaves))
            if function.plan(call, len(leaves), traced) != plan:
                raise _OtherPlanError
            results, _ = _flatten(function.whole(*call[0], **call[1]))
            return [results[i] for i in computed]

        options = {name: x for name, x in function.options.items() if name in _OF_THE_PROGRAM}
        self._shardings: list[Any] = [None] * len(unchanged)  # those that the options ask for
        if (given := function.options.get("in_shardings")) is not None:
            prefix = tuple(given) if isinstance(given, list) else given
            options["in_shardings"] = _for_each_leaf(prefix, self.dynamic_tree.children()[0])
            self._shardings = list(self._unchanged(options["in_shardings"]))
        if (given := function.options.get("out_shardings")) is not None:
            after = _for_each_leaf(given, plan.out_tree)
            options["out_shardings"] = [after[i] for i in computed]
            pairs = zip(unchanged, self._shardings, strict=True)
            self._shardings = [before if after[i] is None else after[i] for i, before in pairs]
        self._has_shardings = any(x is not None for x in self._shardings)

        is_donated = function.donated.map(lambda _: True, ((False,) * len(args), dict.fromkeys(kwargs, False)))
        donated = set(np.flatnonzero(_for_each_leaf(is_donated, in_tree)).tolist()) - set(unchanged.values())
        if donated and unchanged:  # so that JAX refuses to donate a buffer that is also to be handed back
            options["keep_unused"] = True
        program.__name__ = program.__qualname__ = function.name
        self._jitted = jax.jit(program, donate_argnums=sorted(donated), **options)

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
        return self._unflatten(self._in_order([*computed, *unchanged]))

    def _unflatten(self, leaves: Sequence[jax.Array]) -> Any:
        """The first concrete result is flattened with `_REGISTRY`, whose structure then rebuilds later ones faster."""
        if any(issubclass(kind, Tracer) for kind in set(map(type, leaves))):
            return self._out_tree.unflatten(leaves)
        if self._quick_out_tree is not None:
            return self._quick_out_tree.unflatten(leaves)
        result = self._out_tree.unflatten(leaves)
        again, treedef = _flatten(result)
        self._quick_out_tree = treedef if list(map(id, again)) == list(map(id, leaves)) else self._out_tree
        return result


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
        if options.keys() - {"lowering_platforms"}:  # only `jax.export` passes others
            raise TypeError("an exported program must return all of its results itself. Export jax.jit(fn) instead.")
        return _Stage(self._program, self._stage.lower(**options))

    def compile(self, *args: Any, **options: Any) -> _Stage:
        return _Stage(self._program, self._stage.compile(*args, **options))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """As in JAX, the static arguments are left out."""
        try:
            leaves = self._program.dynamic_tree.flatten_up_to((args, kwargs))
        except ValueError as error:
            raise TypeError(
                "this function was compiled for arguments of another structure. Leave out the static arguments, and "
                "compile it again if a flag or a mask has changed."
            ) from error
        return self._program.result(self._stage(*leaves), leaves)
