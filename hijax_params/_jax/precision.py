"""The precision of matrix products. By default a GPU rounds their float32 operands to 10 bits, and a TPU to 7."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def highest_precision() -> Iterator[None]:
    """Products that are traced in this block, or in a function that it decorates, keep all bits of their operands.

    A product with its own `precision=` keeps that, and so do all if the user has set `jax_default_matmul_precision`.
    """
    with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):  # type: ignore[attr-defined]
        yield
