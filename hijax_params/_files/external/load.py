"""`load_weights`: plain numbers from any source into a tree that keeps its own rules."""

from __future__ import annotations

import warnings

import jax

from ..._jax.types import T
from ..errors import some
from ..reader import OpenFiles, is_path
from .layout import Rename, Stacked, Transpose
from .matching import Matcher
from .model import Model
from .source import added


def load_weights(
    tree: T,
    source: object,
    *,
    strict: bool = True,
    cast: bool = False,
    rename: Rename = None,
    stacked: Stacked = None,
    transpose: Transpose = None,
    key: jax.Array | None = None,
    keep_quantized: bool = False,
) -> T:
    """Return `tree` with its own rules, dtypes and shardings, and with the values of `source`.

    A quantized weight is quantized again, and of an adapted one the base is loaded. Your own Derived gets what
    `fn.parts_for(value)` returns, and a source that has its parts, such as `q/a`, loads them as they are. A tie, or a
    Param in two places, takes one tensor; if `source` has two, they must agree. Held entries are loaded too. A ref
    Param is filled in place, and not at all if the load fails. In names and paths, `.` and `/` are the same.

    Args:
        tree: what to load into. It may be abstract, except for its dynamic masks. Its random keys, scalar counters and
            settings need no tensor, and abstract counters then start at zero.
        source: a dict or another tree, a safetensors file, the index of a sharded checkpoint, or a folder.
        strict: False allows missing and extra names, and warns once with both lists.
        cast: convert each tensor to the dtype of its place. A number that would overflow is an error.
        rename: a function from a tensor's name to its path, or to None to skip it. Or a dict of the same, in which `*`
            stands for any text: an entry without `*` is tried first, and then the others in order. A dict works for
            `save_weights` too.
        stacked: the path under which weights have an axis of layers. `layers/w[3]` is then `layers/3/w`. A list of
            paths gives several such axes, and a dict from each path to its axis puts them anywhere.
        transpose: a `where` that selects the matrices to transpose, or `{where: "h w in out -> out in h w"}`, from the
            tree's axes to the tensor's. A square matrix that it leaves out is an error if others of its kind are
            transposed, or if it is a `kernel` that comes from a `weight`. The pattern `"a b -> a b"` leaves it as it
            is.
        key: for the random keys and the factors of adapters that are only shapes in `tree`. By default key 0.
        keep_quantized: make each weight that is quantized in `source` a frozen quantized weight with the same codes. By
            default it gives its real values, which need no `cast`.

    Returns:
        A new tree.

    >>> tree = {"layers": {"kernel": hp.Param(jnp.zeros((2, 1, 2)), frozen=True)}}
    >>> source = {f"layers.{i}.weight": jnp.full((2, 1), i + 1.0) for i in range(2)}
    >>> loaded = hp.load_weights(tree, source, rename={"*.weight": "*/kernel"}, stacked="layers", transpose="*/kernel")
    >>> loaded["layers"]["kernel"].frozen, loaded["layers"]["kernel"].value.tolist()
    (True, [[[1.0, 1.0]], [[2.0, 2.0]]])
    """
    if is_path(tree):
        raise TypeError(f"the tree is the path {tree!r}. The source comes last: hp.load_weights(tree, source).")
    matcher = Matcher(Model(tree, rename, stacked, transpose), cast, keep_quantized)
    with added(matcher, source):
        missing, extra = matcher.missing(), matcher.extra
        matcher.doubt_squares()
        matcher.check(missing if strict else [], extra if strict else [])
        if missing or extra:
            warnings.warn(
                f"load_weights leaves what the source lacks as it was: {some(missing)}. "
                f"It skips what has no place in the tree: {some(extra)}.",
                stacklevel=2,
            )
        return matcher.load(key)


def load_like(like: T, files: OpenFiles) -> T:
    """`hp.load` of another tool's files. Unlike `load_weights`, it needs tensors for counters and keys too."""
    matcher = Matcher(Model(like), cast=False, keep_numpy=True)
    for name, tensor in files.tensors.items():
        matcher.add(name, tensor, name)
    matcher.check(matcher.missing(with_state=True), matcher.extra)
    return matcher.load()
