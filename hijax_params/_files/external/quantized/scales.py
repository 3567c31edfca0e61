"""Scales for a whole tensor, for each channel, or for each tile of its last two axes."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np

from ...._jax.types import Shape
from ...tensors import Tensor
from .tensor import Settings, numbers

_SCALES = ("float16", "bfloat16", "float32", "float64", "float8_e8m0fnu")


@dataclasses.dataclass(frozen=True)
class Grid:
    """The scales of one weight, and the tiles that they belong to."""

    shape: Shape  # of the weight
    tensor: Tensor  # the scales
    counts: Shape  # of the tiles along each axis
    tile: Shape

    @classmethod
    def of(cls, shape: Shape, scales: Tensor, settings: Settings) -> Grid:
        if scales.dtype not in _SCALES:
            raise ValueError(f"its scales are {scales.dtype}, as in MXFP8 or NVFP4. Dequantize it with its own tool")
        counts = scales.shape if len(scales.shape) > 1 else (*scales.shape, *[1] * (len(shape) - len(scales.shape)))
        if len(counts) != len(shape) or len(shape) < 2 or 0 in (*shape, *counts):
            raise ValueError(f"its scales of shape {scales.shape} do not fit the shape {shape}. Use another copy")
        even = tuple(-(-size // count) for size, count in zip(shape, counts, strict=True))
        if all(count in (1, size) for size, count in zip(shape, counts, strict=True)):
            return cls(shape, scales, counts, even)
        # The last tiles may be cut short, so the counts do not give the size of a tile, and the config must. With no
        # config, only tiles that divide the weight evenly into a power of two are accepted.
        is_plain = all(n == 1 or (size == n * x and x.bit_count() == 1) for size, n, x in zip(shape, counts, even))  # noqa: B905
        tiles = {(*even[:-2], *tile) for tile in _stated_tiles(settings)} or ({even} if is_plain else set())
        fitting = [tile for tile in tiles if counts == tuple(-(-n // x) for n, x in zip(shape, tile, strict=True))]
        if len(fitting) != 1:
            raise ValueError(
                f"its scales have the shape {scales.shape} for a weight of shape {shape}, and nothing tells the size "
                "of their blocks. Pass the folder, with a config.json whose quantization_config has that size"
            )
        return cls(shape, scales, counts, fitting[0])

    @property
    def block(self) -> int:
        return self.tile[-1]

    def by_row(self, numbers: np.ndarray) -> np.ndarray:
        """Repeat one number for each tile, so that each row has one for each of its blocks."""
        tiles = (np.arange(size) // step for size, step in zip(self.shape[:-1], self.tile, strict=False))
        return numbers.reshape(self.counts)[np.ix_(*tiles)]

    def scales(self, power_of_two: int = 1) -> np.ndarray:
        """The scale of each block of each row, times a power of two, in the narrowest dtype that keeps them exact."""
        exact = jnp.bfloat16 if self.tensor.dtype in ("bfloat16", "float8_e8m0fnu") else np.float32
        return self.by_row((numbers(self.tensor, np.float32) * power_of_two).astype(exact))


def schemes(settings: Settings) -> list[Settings]:
    """compressed-tensors' settings for the weights of each group of layers."""
    groups = settings.get("config_groups")
    found = [x.get("weights") for x in groups.values() if isinstance(x, dict)] if isinstance(groups, dict) else []
    return [scheme for scheme in found if isinstance(scheme, dict)]


def _stated_tiles(settings: Settings) -> list[Shape]:
    tiles = [settings.get("weight_block_size")]
    tiles += [scheme.get("block_structure") or [1, scheme.get("group_size")] for scheme in schemes(settings)]
    pairs = (tile for tile in tiles if isinstance(tile, list) and len(tile) == 2)
    return [tuple(tile) for tile in pairs if all(isinstance(size, int) and size > 0 for size in tile)]
