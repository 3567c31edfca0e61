"""What the checkpoint tests share: a strict comparison of trees, and files put together by hand."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import hijax_params as hp


def facts(leaf):
    """All that a checkpoint must keep of a leaf, with the numbers as bytes."""
    if hp.is_param(leaf):
        mask = None if leaf.mask is None else (leaf.mask.shape, np.asarray(leaf.mask).tolist())
        options = leaf.storage, leaf.frozen, leaf.dynamic_mask, leaf.hook, leaf.constraint
        return *options, np.asarray(leaf.bounds).tolist(), mask, facts(leaf.raw)
    if isinstance(leaf, jax.Array):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        numbers = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return "jax", str(leaf.dtype), leaf.shape, jax.typeof(leaf).weak_type, numbers.tobytes()
    if isinstance(leaf, np.ndarray | np.generic):
        return type(leaf), leaf.dtype, leaf.shape, leaf.tobytes()
    return type(leaf), repr(leaf)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual, hp.is_param), jax.tree.leaves(expected, hp.is_param), strict=True
    ):
        assert facts(a) == facts(b), jax.tree_util.keystr(path)


def split(data):
    """The header and the tensors' bytes of a safetensors file."""
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def joined(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def edit_manifest(path, edit):
    header, body = split(path.read_bytes())
    manifest = json.loads(header["__metadata__"]["hijax_params"])
    edit(manifest)
    header["__metadata__"]["hijax_params"] = json.dumps(manifest)
    path.write_bytes(joined(header, body))


def write_shards(folder, *shards):
    """A sharded checkpoint, as transformers lays one out. Returns the path of its index."""
    homes = {}
    for i, tensors in enumerate(shards):
        name = f"model-{i + 1:05}-of-{len(shards):05}.safetensors"
        safetensors.numpy.save_file(tensors, folder / name)
        homes |= dict.fromkeys(tensors, name)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))
    return index


def read_all(folder):
    """The tensors in a folder, found as transformers finds them and read by the safetensors library."""
    if (folder / "model.safetensors").is_file():
        return safetensors.numpy.load_file(folder / "model.safetensors")
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {home: safetensors.numpy.load_file(folder / home) for home in set(homes.values())}
    return {name: shards[home][name] for name, home in homes.items()}


def at_each_step(folder, save):
    """Copies of `folder` as it is before each change that `save()` makes to a name in it, and at the end."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, folder.with_name(f"step{len(copies)}"), symlinks=True))

    def after_a_copy(call):
        return lambda *args, **kwargs: (copy(), call(*args, **kwargs))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        save()
    copy()
    return copies
