"""Checkpoints of several files: a bad one gets an error that names the file and the cause."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from checkpoint_helpers import write_shards
from helpers import equal

import hijax_params as hp

W = np.array([[1.5, 2.0], [0.25, 3.0]], np.float32)
TREE = {"a": W, "b": -W}
SECOND, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n"


def with_home(name):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {"a": name, "b": SECOND}}))


def as_torch_saves(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("pytorch_model/data.pkl", pickle.dumps({}))


def only(*names, write=as_torch_saves):
    def change(folder):
        for file in list(folder.iterdir()):
            file.unlink()
        for name in names:
            write(folder / name)

    return change


FAULTS = {
    f"{INDEX}.*shard that is not there.*{SECOND}": lambda folder: (folder / SECOND).unlink(),
    f"but no index.*{INDEX}": lambda folder: (folder / INDEX).unlink(),
    f"{INDEX}.*not valid JSON": lambda folder: (folder / INDEX).write_text("<html>"),
    f"{INDEX}.*no 'weight_map'": lambda folder: (folder / INDEX).write_text('{"weight_map": ["a"]}'),
    f"{INDEX}.*'../a.safetensors', which is outside": with_home("../a.safetensors"),
    f"{INDEX}.*'/a.safetensors', which is outside": with_home("/a.safetensors"),
    f"{INDEX}.*'C:.*which is outside": with_home("C:\\a.safetensors"),
    f"{INDEX}' puts 'a' in '{SECOND}', which lacks it": with_home(SECOND),
    f"{SECOND}.*Git LFS pointer.*git lfs pull": lambda folder: (folder / SECOND).write_text(LFS),
    f"{INDEX}.*Git LFS pointer": lambda folder: (folder / INDEX).write_text(LFS),
    f"{SECOND}.*truncated": lambda folder: os.truncate(folder / SECOND, 80),
    f"{SECOND}.*a pickle": lambda folder: as_torch_saves(folder / SECOND),
    "'pytorch_model.bin' is a pickle": only("pytorch_model.bin", "training_args.bin"),
    "no safetensors file.*model.safetensors": only("training_args.bin"),
    "several checkpoints: ema.safetensors, fp16.safetensors": only("ema.safetensors", "fp16.safetensors"),
    "model.gguf.*a GGUF file": only("model.gguf", write=lambda file: file.write_bytes(b"GGUF" + bytes(range(99)))),
    f"{INDEX}.*the name 'a' occurs twice": lambda folder: (folder / INDEX).write_text('{"a": "", "a": ""}'),
    "load_adapter": only("adapter_model.safetensors"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_is_refused_with_the_file_and_the_cause(tmp_path, message):
    write_shards(tmp_path, {"a": W}, {"b": -W})
    FAULTS[message](tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        hp.load_weights(TREE, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_saved_is_read(tmp_path, encoding):
    index = write_shards(tmp_path, {"a": W}, {"b": -W})
    index.write_text(index.read_text(), encoding, newline="\r\n")
    equal(hp.load(tmp_path)["b"], -W)
