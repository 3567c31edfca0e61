"""`w[ids]`, `w @ x` and `x @ w` for the weights that have a cheap way to them: compact, adapted and quantized ones.

That way is `hp.specialize` of the one operation, so each product is written once. It is in a layer above this one,
which installs it here when the library is imported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import jax

Name = Literal["take", "matmul", "rmatmul"]

# From the operation, the weight and the other operand to the result, or to None if the weight has no cheap way to it.
specialized: Callable[[Name, Any, Any], jax.Array | None]
