"""Refusing an adapter whose axes were left to the default, when the program shows that the default is wrong."""

from __future__ import annotations

from collections.abc import Mapping

from .._jax.equations import Body
from .._param import Derived
from .._trees import paths
from .._trees.sites import Site
from ..derived._lora import Lora, axes_of, formula_of
from .uses import Use, deciding, same_axes, uses_in


def check_default_axes(body: Body, operands: Mapping[int, Site]) -> None:
    """`operands` has the weights that `body` takes, by position. One use that agrees is enough, as for a tied table."""
    if not any(map(_has_defaults, operands.values())):
        return
    uses = uses_in(body, operands)
    for site in filter(_has_defaults, operands.values()):
        clear = [use for use in deciding(uses[site]) if use.inputs and {*use.inputs}.isdisjoint(use.outputs)]
        if clear and not any(_agrees(site.leaf, use) for use in clear):
            axes, use = axes_of(site.leaf), clear[0]
            with paths.at(site.path):
                raise ValueError(
                    f"this adapter has the default axes in_axes={axes.inputs}, stacked={axes.layers or 0}, but its "
                    f"weight is used with {use}. Give hp.lora those, or used_by=lambda params: loss(params, batch)."
                )


def _has_defaults(site: Site) -> bool:
    fn = site.leaf.fn if isinstance(site.leaf, Derived) else None
    return isinstance(fn, Lora) and (fn.inputs_from == "default" or fn.default_layers)


def _agrees(weight: Derived, use: Use) -> bool:
    fn, shape, axes = formula_of(weight), weight.shape, axes_of(weight)
    picks_a_layer = use.kind == "lookup" and {*use.inputs} <= {*axes.layers}
    has_layers = not fn.default_layers or same_axes(shape, {*use.layers, *axes.layers}, axes.layers)
    return has_layers and (fn.inputs_from != "default" or picks_a_layer or same_axes(shape, use.inputs, axes.inputs))
