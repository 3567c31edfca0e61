"""Custom gradients and fixed points as lifted transforms: the function takes a module, as under `nn.while_loop`.

The function is traced once, on copies of the module's scopes. So every call of that trace draws the same keys, and
the variables that it assigns to come out as a result, which is published once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import lift, unfreeze
from flax.linen.transforms import lift_direct_transform

from .. import _implicit
from .._implicit import Arguments, Call, Name, Named, Rule, decorate, named_in
from .._jax.closure import split_aux
from .._jax.types import T
from .._trees.edits import unwrap

# From the arguments to the function's result and the variables that it leaves behind.
Pure = Callable[..., tuple[Any, "Groups"]]
# Variables as `lift.pack` has them: one group, with a dict of collections for each scope.
Groups = tuple[Sequence[dict[str, Any]], ...]


def custom_gradient(
    fn: Callable[..., object] | None = None,
    rule: Rule[object] | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
) -> Callable[..., Any]:
    """`hp.custom_gradient` for `fn(module, *args)`, which may create parameters, draw keys and update variables.

    Args:
        fn: a method, or a function whose first argument is a bound module.
        rule: `rule(apply, params, *args)` as in `hp.custom_gradient`, with no module. Its `apply.paths` are those in
            the model's collections, and all collections but "params" are state.
        static_argnums: as in `hp.custom_gradient`. The module is argument 0.

    Returns:
        A function with the arguments of `fn`. Without `fn`, a decorator that makes one.

    >>> import flax.linen as nn
    >>> def reversed_gradient(apply, params, x):
    ...     y, vjp = jax.vjp(apply, params, x)
    ...     return y, lambda dy: vjp(-dy)
    >>> class Model(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, x):
    ...         return custom_gradient(lambda layer, x: layer(x), reversed_gradient)(nn.Dense(1), x).sum()
    >>> x = jnp.array([3.0])
    >>> print(jax.grad(Model().apply)(Model().init(jax.random.key(0), x), x)["params"]["Dense_0"]["kernel"])
    [[-3.]]
    """
    return decorate(_call_with_rule, fn, rule, static_argnums, takes_module=True)


def _call_with_rule(fn: Callable[..., object], rule: Rule[T], arguments: Arguments) -> T:
    @functools.wraps(fn, updated=())
    def method(module: nn.Module, /, *args: object, **keywords: object) -> object:
        return arguments._replace(static=arguments.static | {0: module}).call(fn, *args, **keywords)

    def solve(pure: Pure, named: Named, *args: object) -> tuple[T, Groups]:
        def with_variables(*args: object, **keywords: object) -> tuple[object, Groups]:
            return pure(*(x for at, x in enumerate(args) if at not in arguments.static), **keywords)

        call = Call(with_variables, arguments._replace(args=args), named)
        return call.output(rule), call.aux()

    return _lifted(solve, method, arguments.static.get(0), arguments.args)


def fixed_point(fn: Callable[[Any, T], object], module: nn.Module, z0: T, **options: Any) -> Any:
    """`hp.fixed_point` for `fn(module, z)`, which may create parameters, draw keys and update variables.

    Each step sees the same keys and the old variables, which are updated once, at the solution. During `init` a
    solve that does not converge is no error.

    Args:
        fn: from the module and a pytree like `z0` to another such pytree.
        module: a bound module, such as `self` or a layer made in it.
        z0: the first guess.
        **options: those of `hp.fixed_point`.

    Returns:
        What `hp.fixed_point` returns.

    >>> import flax.linen as nn
    >>> class Model(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, x):
    ...         layer = nn.Dense(1, kernel_init=nn.initializers.constant(0.5))
    ...         return fixed_point(lambda layer, z: layer(z) + x, layer, x)
    >>> print(Model().init_with_output(jax.random.key(0), jnp.ones(1))[0].round(3))
    [2.]
    """
    has_aux, return_info = options.pop("has_aux", False), options.get("return_info")

    def solve(pure: Pure, _: Named, z0: T) -> tuple[object, Groups]:
        def step(z: T) -> tuple[T, object]:
            result, variables = pure(z)
            z, aux = split_aux(result, has_aux, "z")
            return z, (aux, variables)

        if module.is_initializing():
            options["truncate"] = True
        found = _implicit.fixed_point(step, z0, has_aux=True, **options)
        (z, (aux, variables)), info = found if return_info else (found, None)
        result = (z, aux) if has_aux else z
        return (result, info) if return_info else result, variables

    return _lifted(solve, fn, module, (jax.tree.map(jnp.asarray, unwrap(z0)),))


def _lifted(solve: Pure, fn: Callable[..., object], module: object, args: tuple[object, ...]) -> Any:
    """Run `solve(pure, named, *args)`, where `pure` is `fn` on `module`, and publish the variables that it returns."""
    if not isinstance(module, nn.Module) or module.scope is None:
        raise TypeError(
            f"the module must be a bound linen module, such as `self` or a layer made in it, but it is {module!r:.80}."
        )

    def transform(scope_function: Callable[..., Any], scopes: object, *args: object) -> object:
        def inner(
            make_scopes: Callable[..., object],
            repack: Callable[..., Groups],
            variables: Groups,
            rngs: object,
            *args: object,
        ) -> tuple[object, Groups]:
            def pure(variables: Groups, /, *args: object, **keywords: object) -> tuple[object, Groups]:
                inner_scopes = make_scopes(variables, rngs)
                return scope_function(inner_scopes, *args, **keywords), repack(inner_scopes)

            # Variables are created outside the trace, by the one call that a plain `init` would make.
            created = pure(variables, *args)[1] if module.is_initializing() else None
            present = variables if created is None else _merged(variables, created)
            before = _by_path(scopes)
            result, updated = solve(functools.partial(pure, present), lambda: _named(make_scopes(present, rngs)), *args)
            _refuse_assignments(before, _by_path(scopes))
            return result, updated if created is None else created

        return lift.pack(inner, (True,), (True,), (True,))(scopes, *args)

    return lift_direct_transform(transform, (fn,), module, *args)


def _by_path(scopes: object) -> dict[tuple[object, ...], object]:
    return {
        (collection, *scope.path, *keys): variable
        for scope in jax.tree.leaves(scopes)
        for (collection, *keys), variable in traverse_util.flatten_dict(scope.variables()).items()
    }


def _refuse_assignments(before: dict[tuple[object, ...], object], after: dict[tuple[object, ...], object]) -> None:
    """The function must assign in the copies of the scopes. What it assigns in the real ones would be overwritten."""
    for path in after:
        if after[path] is not before.get(path):
            raise TypeError(
                f"`fn` assigns to {'/'.join(map(str, path))!r} through a module or a variable that it closes over, and "
                "that would be lost. Reach it through the module that `fn` gets as its first argument."
            )


def _named(scopes: object) -> Iterator[tuple[Name, object]]:
    for scope in jax.tree.leaves(scopes):
        for collection, variables in scope.variables().items():
            yield from named_in(variables, "param" if collection == "params" else "state", "/".join(scope.path))


def _merged(given: Groups, created: Groups) -> Groups:
    (old,), (new,) = given, created
    flat = (
        traverse_util.flatten_dict(unfreeze(a)) | traverse_util.flatten_dict(b) for a, b in zip(old, new, strict=True)
    )
    return (tuple(map(traverse_util.unflatten_dict, flat)),)
