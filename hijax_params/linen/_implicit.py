"""Custom gradients and fixed points as lifted transforms: the function takes a module, as under `nn.while_loop`.

The function is traced once, on copies of the module's scopes. So every call of that trace draws the same keys, and
the variables that it assigns to come out as a result, which is published once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import lift, unfreeze
from flax.linen.transforms import lift_direct_transform

from .. import _implicit
from .._implicit import Lifted, Rule
from .._jax.closure import Closure, split_aux
from .._jax.types import T
from .._trees.edits import unwrap

# From the arguments to the function's result and the variables that it leaves behind.
Pure = Callable[..., tuple[Any, "Groups"]]
# Variables as `lift.pack` has them: one group, with a dict of collections for each scope.
Groups = tuple[Sequence[dict[str, Any]], ...]


def custom_gradient(fn: Callable[..., object], rule: Rule[T]) -> Callable[..., T]:
    """`hp.custom_gradient` for `fn(module, *args)`, which may create parameters, draw keys and update variables.

    The result is called as `fn` is. `rule(apply, params, *args)` gets no module.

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

    def solve(pure: Pure, *args: object) -> tuple[object, Groups]:
        closure = Closure(pure, *args)
        values = closure.read()
        output = _implicit.custom_gradient(lambda *args: closure(values, *args)[0][0], rule)(*args)

        def effects() -> tuple[Any, None]:
            (_, variables), writes = closure(values, *args)
            return (variables, writes), None

        lifted = Lifted(effects)  # which runs only what they need: the rest of `fn` may have no derivative
        variables, writes = lifted.body.main(lifted.values)
        closure.commit(writes)
        return output, variables

    @functools.wraps(fn, updated=())
    def call(module: nn.Module, *args: object, **kwargs: object) -> T:
        return _lifted(solve, functools.wraps(fn, updated=())(functools.partial(fn, **kwargs)), module, args)

    return call


def fixed_point(fn: Callable[[Any, T], object], module: nn.Module, z0: T, **options: Any) -> Any:
    """`hp.fixed_point` for `fn(module, z)`, which may create parameters, draw keys and update variables.

    Each step sees the same keys and the old variables, which are updated once, at the solution. During `init` a
    solve that does not converge is no error.

    >>> import flax.linen as nn
    >>> class Model(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, x):
    ...         layer = nn.Dense(1, kernel_init=nn.initializers.constant(0.5))
    ...         return fixed_point(lambda layer, z: layer(z) + x, layer, x)
    >>> print(Model().init_with_output(jax.random.key(0), jnp.ones(1))[0].round(3))
    [2.]
    """
    has_aux, return_info = options.pop("has_aux", False), options.pop("return_info", False)

    def solve(pure: Pure, z0: T) -> tuple[object, Groups]:
        def step(z: T) -> tuple[T, object]:
            result, variables = pure(z)
            z, aux = split_aux(result, has_aux, "z")
            return z, (aux, variables)

        lenient = return_info or module.is_initializing()
        found = _implicit.fixed_point(step, z0, has_aux=True, return_info=lenient, **options)
        (z, (aux, variables)), info = found if lenient else (found, None)
        result = (z, aux) if has_aux else z
        return (result, info) if return_info else result, variables

    return _lifted(solve, fn, module, (jax.tree.map(jnp.asarray, unwrap(z0)),))


def _lifted(solve: Pure, fn: Callable[..., object], module: nn.Module, args: tuple[object, ...]) -> Any:
    """Run `solve(pure, *args)`, where `pure` is `fn` on `module`, and publish the variables that it returns."""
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
            def pure(variables: Groups, *args: object) -> tuple[object, Groups]:
                inner_scopes = make_scopes(variables, rngs)
                return scope_function(inner_scopes, *args), repack(inner_scopes)

            if not module.is_initializing():
                return solve(functools.partial(pure, variables), *args)
            # Variables are created outside the trace, by the one call that a plain `init` would make.
            created = pure(variables, *args)[1]
            return solve(functools.partial(pure, _merged(variables, created)), *args)[0], created

        return lift.pack(inner, (True,), (True,), (True,))(scopes, *args)

    return lift_direct_transform(transform, (fn,), module, *args)


def _merged(given: Groups, created: Groups) -> Groups:
    (old,), (new,) = given, created
    flat = (
        traverse_util.flatten_dict(unfreeze(a)) | traverse_util.flatten_dict(b) for a, b in zip(old, new, strict=True)
    )
    return (tuple(map(traverse_util.unflatten_dict, flat)),)
