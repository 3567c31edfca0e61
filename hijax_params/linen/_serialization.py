"""`flax.serialization` for Params and for the state of `hp.optimizer`.

A Param is written as its plain value, so files pass between trees with and without Params. The rules come from the
target. An optimizer state is right only for the rules that it was made under, so it is written with a record of them.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import warnings

import jax
import numpy as np
from flax import serialization
from jax.typing import ArrayLike

from .._jax import tracing
from .._jax.arraylike import read
from .._optimizer.state import Layout, Seat
from .._param import Param, as_array, raw_for, rules_of
from .._param.subclasses import register_all
from .._rules import encoding
from .._rules.masks import StaticMask
from .._trees import paths as _paths

_USE_SAVE = "hp.save and hp.load keep the rules along with the values."


def _param_state(param: Param) -> Param | jax.Array:
    # linen also sends each attribute of a module through here and back. A second read would run a hook twice.
    value = param.value
    return param if isinstance(value, tracing.Tracer) else value


def _restore_param(target: Param, state: Param | ArrayLike) -> Param:
    if state is target:
        return target
    with _paths.at(serialization.current_path().removeprefix("./")):
        if np.shape(state) != target.shape:
            raise ValueError(
                f"the loaded value has shape {np.shape(state)}, but the model's has shape {target.shape}. "
                "Load weights that were made for this model."
            )
        return target.replace(raw=raw_for(as_array(read(state)), rules_of(target), is_saved=True))


def _described(seat: Seat) -> str:
    """The encoded rules in words, with a digest for the mask. Files hold this text, so it must not change."""
    fields = encoding.encode(seat.rules, seat.value_shape, lambda *_: _digest(seat.rules.mask))
    words = [f"shape {seat.value_shape}", f"{fields['storage']} storage", fields.get("mask")]
    return f"trains, with {', '.join(filter(None, [*words, fields['dynamic_mask'] and 'a dynamic mask']))}"


def _digest(mask: StaticMask | None) -> str:
    assert mask is not None
    digest = hashlib.sha256(repr(mask.pattern.shape).encode() + np.packbits(mask.pattern).tobytes()).hexdigest()
    return f"the mask {mask!r} ({digest[:12]})"


def _warn_of_dynamic_masks(layout: Layout) -> None:
    paths = [seat.path for seat in layout.seats if seat.rules.dynamic_mask]
    if paths:
        warnings.warn(
            f"flax.serialization does not write dynamic masks, such as that of {paths[0]!r}. Training will resume "
            f"with the target's masks, and entries that those do not hold will grow back. {_USE_SAVE}",
            stacklevel=2,
        )


def _layout_state(layout: Layout) -> np.ndarray:
    _warn_of_dynamic_masks(layout)
    record = {seat.path: (_described(seat), seat.cohort) for seat in layout.seats}
    return np.frombuffer(json.dumps(record).encode(), np.uint8)


def _restore_layout(target: Layout, state: ArrayLike) -> Layout:
    record = json.loads(np.asarray(state, np.uint8).tobytes())
    theirs = {path: text for path, (text, _) in record.items()}
    ours = {seat.path: _described(seat) for seat in target.seats}
    for path, _ in sorted(ours.items() ^ theirs.items()):
        raise ValueError(
            f"the optimizer state was saved under other rules. In the file {path!r} {theirs.get(path, 'is frozen')}; "
            f"in the target it {ours.get(path, 'is frozen')}. flax.serialization takes the rules from the target, "
            f"so give its params the same ones before tx.init. {_USE_SAVE}"
        )
    if {cohort for _, cohort in record.values()} != {seat.cohort for seat in target.seats}:
        raise ValueError(
            "the optimizer state has its own step counts for parameters that were released late, and the file and "
            "the target differ in those. Repeat each release on the target, with state = tx.adapt(state, params). "
            f"{_USE_SAVE}"
        )
    _warn_of_dynamic_masks(target)
    seats = tuple(dataclasses.replace(seat, cohort=record[seat.path][1]) for seat in target.seats)
    return dataclasses.replace(target, seats=seats)


register_all(Param, lambda kind: serialization.register_serialization_state(kind, _param_state, _restore_param, True))
serialization.register_serialization_state(Layout, _layout_state, _restore_layout)
