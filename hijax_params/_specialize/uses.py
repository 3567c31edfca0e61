"""What a traced program uses each axis of a weight for: summed over in a product, looked up along, or looped over.

The program is only read. Each array in it is some *views* of weights, or an *activation*: it was computed from the
result of a product or a lookup, so it is no weight whatever went into it. A constant is an array with no views.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, primitives

from .._jax import equations
from .._jax.equations import Body
from .._jax.primitives import ragged_dot_p, shard_map_p
from .._jax.types import Shape
from . import report
from .moves import Reshape

_OTHER = (-1,)  # on an axis that the weight does not have, such as that of the ids of a lookup


class Use(NamedTuple):
    """The axes are the weight's own, in rising order."""

    kind: str  # "product", "grouped", "lookup", or "hidden" in a kernel that cannot be read
    layers: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    equation: JaxprEqn

    def __str__(self) -> str:
        axes = "" if self.kind == "hidden" else f"in_axes={self.inputs}, stacked={self.layers or 0} "
        return axes + report.where(self.equation)


def deciding(uses: Sequence[Use]) -> list[Use]:
    """The uses that decide a weight's axes: no lookup that only picks a layer, and a kernel only as a last resort."""
    layers = {axis for use in uses if use.kind != "hidden" and use.kind != "lookup" for axis in use.layers}
    readable = [use for use in uses if use.kind != "hidden" and not (use.kind == "lookup" and {*use.inputs} <= layers)]
    return readable or list(uses)


def same_axes(shape: Shape, axes: Iterable[int], others: Iterable[int]) -> bool:
    """An axis of size 1 makes no difference."""
    return all(shape[axis] == 1 for axis in {*axes} ^ {*others})


class _View(NamedTuple):
    """How the axes of an array line up with those of one weight that it was made from."""

    name: Hashable
    shape: Shape  # of the weight
    labels: tuple[tuple[int, ...], ...]  # for each axis of the array, the weight's axes that it is made of
    layers: tuple[int, ...] = ()  # the weight's axes along which one entry has been picked

    def on(self, axes: Iterable[int]) -> set[int]:
        return {label for axis in axes for label in self.labels[axis]}

    def picked(self, axes: Iterable[int]) -> _View:
        gone = list(axes)
        labels = tuple(() if axis in gone else label for axis, label in enumerate(self.labels))
        return self._replace(labels=labels, layers=(*self.layers, *self.on(gone)))

    def arranged(self, sources: Iterable[int | None]) -> _View:
        """With the axis `sources[i]` as its axis `i`, or a new one where that is None."""
        return self._replace(labels=tuple(_OTHER if axis is None else self.labels[axis] for axis in sources))

    def reshaped(self, before: Shape, after: Shape) -> _View:
        labels: list[tuple[int, ...]] = [()] * len(after)
        for old, new in Reshape(after).groups(before):
            for axis in new:
                labels[axis] = sum((self.labels[source] for source in old), ())
        return self._replace(labels=tuple(labels))

    def use(self, kind: str, batch: Iterable[int], summed: Iterable[int], equation: JaxprEqn) -> Use:
        """The use with these axes of the array. A split axis of the weight counts as layers only if all of it is."""
        batch, summed = list(batch), list(summed)
        inputs, outputs = self.on(summed), self.on(set(range(len(self.labels))) - {*batch, *summed})
        layers = (self.on(batch) | set(self.layers)) - inputs - outputs
        lost = set(range(len(self.shape))) - layers - inputs - outputs  # reshapes drop the axes of size 1
        axes = (layers, inputs | lost if inputs else inputs, outputs)
        return Use(kind, *(tuple(sorted(each - {*_OTHER})) for each in axes), equation)  # type: ignore[call-arg, arg-type]


_Flow = tuple[_View, ...] | None  # None is an activation


def uses_in(body: Body, names: Mapping[int, Hashable]) -> dict[Hashable, list[Use]]:
    """The uses of the weights that `body` takes. `names` has a name for each, by its position among the operands."""
    variables = [*body.jaxpr.constvars, *body.jaxpr.invars][len(body.constants) :]
    weights = {i: _View(name, shape := _shape(variables[i]), _own_labels(shape)) for i, name in names.items()}
    reading = _Reading(names.values())
    reading.body(body, [(weights[i],) if i in weights else () for i in range(len(variables))])
    return reading.uses


def _own_labels(shape: Shape) -> tuple[tuple[int, ...], ...]:
    return tuple((axis,) for axis in range(len(shape)))


def _shape(variable: Any) -> Shape:
    return getattr(variable.aval, "shape", ())


def _is_activation(flow: _Flow) -> bool:
    """Rows that were looked up count as an activation, for an equation that combines them with another array."""
    return flow is None or any(_OTHER[0] in label for view in flow for label in view.labels)


def _joined(flows: Sequence[_Flow]) -> _Flow:
    views = tuple(dict.fromkeys(view for flow in flows for view in flow or ()))
    return views if views or None not in flows else None


class _Reading:
    def __init__(self, names: Iterable[Hashable]) -> None:
        self.uses: dict[Hashable, list[Use]] = {name: [] for name in names}

    def body(self, body: Body, operands: Sequence[_Flow]) -> list[_Flow]:
        variables = [*body.jaxpr.constvars, *body.jaxpr.invars][len(body.constants) :]
        flows: dict[object, _Flow] = dict(zip(variables, operands, strict=True))

        def read(atoms: Sequence[object]) -> list[_Flow]:
            return [() if isinstance(atom, Literal) else flows.get(atom, ()) for atom in atoms]

        for equation in body.jaxpr.eqns:
            flows.update(zip(equation.outvars, self._results(equation, read(equation.invars)), strict=True))
        return read(body.jaxpr.outvars)

    def _results(self, equation: JaxprEqn, operands: list[_Flow]) -> list[_Flow]:
        primitive, count = equation.primitive, len(equation.outvars)
        if not any(operands):
            return [_joined(operands)] * count
        if _has_bodies(equation):
            return self._bodies(equation, operands)
        if primitive is primitives.conv_general_dilated_p:
            self._convolution(equation, operands[1])
        elif primitive in (primitives.dot_general_p, ragged_dot_p):
            self._dot(equation, operands)
        elif equation.params.keys() & {"grid_mapping", "target_name"}:  # a Pallas kernel, or a foreign one
            for view in _joined(operands) or ():
                self.uses[view.name].append(view.use("hidden", (), (), equation))
        elif primitive is primitives.gather_p:
            return [tuple(self._gathered(equation, view) for view in operands[0] or ()) or None]
        else:
            if primitive is primitives.dynamic_slice_p:
                for view in operands[0] or ():
                    self._lookup(equation, view, (), _cut_to_one(equation.invars[0], equation.outvars[0]))
            return [_passed_on(equation, operands, i) for i in range(count)]
        return [None] * count

    def _bodies(self, equation: JaxprEqn, operands: list[_Flow]) -> list[_Flow]:
        is_scan = equation.primitive is primitives.scan_p
        shared, carried = equations.scan_counts(equation) if is_scan else (len(operands), len(equation.outvars))
        given = [*operands[: shared + carried], *map(_layer_of, operands[shared + carried :])]
        results = []
        for body in equations.bodies(equation):
            own = len(body.jaxpr.constvars) + len(body.jaxpr.invars) - len(body.constants) - len(body.shared)
            results.append(self.body(body, [*(given[i] for i in body.shared), *given[len(given) - own :]]))
        if equation.primitive is primitives.while_p:  # the first body is the condition
            return results[-1]
        flows = [_joined(branches) for branches in zip(*results, strict=True)]
        return [*flows[:carried], *map(_stack_of, flows[carried:])]

    def _dot(self, equation: JaxprEqn, operands: list[_Flow]) -> None:
        ragged = equation.params.get("ragged_dot_dimension_numbers")
        summed, batch = ragged.dot_dimension_numbers if ragged else equation.params["dimension_numbers"]
        batch = (batch[0], (*batch[1], *ragged.rhs_group_dimensions)) if ragged else batch
        found = []
        for side in (0, 1):
            for view in operands[side] or ():
                use = view.use("product", batch[side], summed[side], equation)
                is_rows = _OTHER[0] in view.on(set(range(len(view.labels))) - {*batch[side], *summed[side]})
                found += [(view.name, use, is_rows)] if use.inputs and use.outputs else []
        # What was looked up is an expert if it multiplies an activation, and is the activation if it meets a weight.
        for name, use, _ in [each for each in found if not each[-1]] or found:
            self.uses[name].append(use)

    def _convolution(self, equation: JaxprEqn, kernel: _Flow) -> None:
        features, *summed = equation.params["dimension_numbers"].rhs_spec
        groups = equation.params["feature_group_count"]
        for view in kernel or ():
            # `vmap` makes one kernel of many: their axis joins that of the features, with a group for each.
            mapped = view.labels[features][:-1] if groups > 1 else ()
            labels = tuple(x[len(mapped) :] if axis == features else x for axis, x in enumerate(view.labels))
            kind = "grouped" if groups > math.prod(view.shape[axis] for axis in mapped) else "product"
            use = view._replace(labels=labels, layers=(*view.layers, *mapped)).use(kind, (), summed, equation)
            self.uses[view.name] += [use] if use.inputs and use.outputs else []

    def _gathered(self, equation: JaxprEqn, view: _View) -> _View:
        numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
        before = _shape(equation.invars[0])
        picked = [axis for axis in numbers.start_index_map if sizes[axis] == 1 < before[axis]]
        self._lookup(equation, view, numbers.operand_batching_dims, picked)
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = (axis for axis in range(len(before)) if axis not in dropped)
        sources = [next(kept) if i in numbers.offset_dims else None for i in range(len(_shape(equation.outvars[0])))]
        return view.picked([*picked, *dropped]).arranged(sources)

    def _lookup(self, equation: JaxprEqn, view: _View, batch: Iterable[int], picked: Sequence[int]) -> None:
        use = view.use("lookup", batch, picked, equation)
        self.uses[view.name] += [use] if use.inputs and use.outputs else []


def _has_bodies(equation: JaxprEqn) -> bool:
    loops = (primitives.scan_p, primitives.while_p, primitives.cond_p, shard_map_p)
    is_custom = equations.brings_its_own_derivative(equation) and equation.primitive is not primitives.linear_solve_p
    return equation.primitive in loops or equations.is_call(equation) or is_custom


def _layer_of(stack: _Flow) -> _Flow:
    return stack and tuple(view.picked([0]).arranged(range(1, len(view.labels))) for view in stack)


def _stack_of(layer: _Flow) -> _Flow:
    return layer and tuple(view._replace(labels=((), *view.labels)) for view in layer)


def _cut_to_one(before: object, after: object) -> list[int]:
    return [axis for axis, (old, new) in enumerate(zip(_shape(before), _shape(after), strict=True)) if new == 1 < old]


def _passed_on(equation: JaxprEqn, operands: list[_Flow], position: int) -> _Flow:
    """One result of an equation that is no product: a move, or arithmetic that leaves the axes what they are."""
    primitive, result = equation.primitive, equation.outvars[position]
    pairs = list(zip(equation.invars, operands, strict=True))
    pairs = [pairs[position]] if len(pairs) == len(equation.outvars) else pairs  # as of a barrier, one for each
    arrays = [(var, flow) for var, flow in pairs if _shape(var)]
    if len(arrays) == 1:
        ((var, flow),) = arrays
        return flow and tuple(moved for view in flow if (moved := _moved(equation, view, var, result)) is not None)
    if any(_is_activation(flow) for _, flow in arrays):
        return None
    if primitive in (primitives.concatenate_p, jax.lax.stack_p):
        views = _joined(operands) if all(operands) else ()
        if views and primitive is jax.lax.stack_p:
            axis = equation.params["axis"]
            return tuple(view._replace(labels=(*view.labels[:axis], (), *view.labels[axis:])) for view in views)
        return views
    whole = [flow for var, flow in arrays if _shape(var) == _shape(result)]
    # A weight times a mask is still a weight, but data plus a table of positions is not.
    return None if primitive in (primitives.add_p, primitives.sub_p) and not all(whole) else _joined(whole)


def _moved(equation: JaxprEqn, view: _View, source: object, result: object) -> _View | None:
    primitive, params, before, after = equation.primitive, equation.params, _shape(source), _shape(result)
    if primitive is primitives.transpose_p:
        return view.arranged(params["permutation"])
    if primitive is primitives.broadcast_in_dim_p:
        sources = {new: old for old, new in enumerate(params["broadcast_dimensions"]) if before[old] == after[new]}
        labels = (view.labels[sources[i]] if i in sources else _OTHER * (size > 1) for i, size in enumerate(after))
        return view._replace(labels=tuple(labels))
    if primitive in (primitives.reshape_p, primitives.squeeze_p):
        order = params["dimensions"] if primitive is primitives.reshape_p and params["dimensions"] else None
        order = range(len(before)) if order is None else order
        return view.arranged(order).reshaped(tuple(before[axis] for axis in order), after) if all(after) else None
    if primitive is jax.lax.unstack_p:
        return view.picked([params["axis"]]).arranged(i for i in range(len(before)) if i != params["axis"])
    return view.picked(_cut_to_one(source, result)) if len(before) == len(after) else None
