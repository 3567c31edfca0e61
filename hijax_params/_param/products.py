"""`w[ids]`, `w @ x` and `x @ w` without building the dense weight, for compact, adapted and quantized ones.

Each is `hp.specialize` of the one operation, so each product is written once. That function is in a higher layer, which
assigns `specialized` when the library is imported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import jax

Name = Literal["take", "matmul", "rmatmul"]

# From the operation, the weight and the other operand to the result, or to None if the weight has no cheap way to it.
specialized: Callable[[Name, Any, Any], jax.Array | None]
