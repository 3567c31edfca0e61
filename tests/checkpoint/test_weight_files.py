"""Checkpoints of several files: a bad one gets an error that names the file, and a save replaces all of one or none."""

import errno
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_helpers import assert_same, at_each_step, read_all, write_shards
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


def only(*names):
    def change(folder):
        for file in list(folder.iterdir()):
            file.unlink()
        for name in names:
            as_torch_saves(folder / name)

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


def test_the_links_of_a_download_cache_are_followed_and_never_written_through(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    write_shards(blobs, {"a": W}, {"b": -W})
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(f"../blobs/{file.name}")
    equal(hp.load(snapshot)["b"], -W)
    hp.save_weights(snapshot, {"a": 2 * W, "b": W}, max_shard_size=16)
    assert_same([read_all(blobs), read_all(snapshot)], [TREE, {"a": 2 * W, "b": W}])


# Atomic saves

SIZES = {"one file": None, "two shards": 32, "three shards": 16}
OLD, NEW = ({name: W + i + shift for i, name in enumerate("abc")} for shift in (0, 10))


@pytest.mark.parametrize("before", SIZES)
@pytest.mark.parametrize("after", SIZES)
def test_a_kill_at_any_step_leaves_one_whole_checkpoint(tmp_path, before, after):
    """What a kill leaves is what the folder holds at that moment, so it is copied before each system call."""
    folder = tmp_path / "model"
    hp.save_weights(folder, OLD, max_shard_size=SIZES[before])
    copies = at_each_step(folder, lambda: hp.save_weights(folder, NEW, max_shard_size=SIZES[after]))
    is_new = [bool(read_all(copy)["a"][0, 0] > 10) for copy in copies]
    assert is_new == sorted(is_new) and not is_new[0] and is_new[-1]
    for copy, tree in zip(copies, (NEW if new else OLD for new in is_new), strict=True):
        assert_same([read_all(copy), jax.tree.map(np.asarray, hp.load(copy))], [tree, tree])
        hp.save_weights(copy, NEW, max_shard_size=SIZES[after])
        assert_same(read_all(copy), NEW)


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_at_any_step_leaves_one_whole_checkpoint(tmp_path, monkeypatch, call):
    real = getattr(os, call)
    for failing in range(14):
        hp.save_weights(tmp_path, OLD, max_shard_size=32)
        calls = iter(range(100))

        def fail_once(*args, calls=calls, failing=failing, **kwargs):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail_once)
            try:
                hp.save_weights(tmp_path, NEW, max_shard_size=16)
                expected = NEW
            except OSError as error:
                assert "nothing was saved" in str(error)
                expected = OLD
        assert_same(read_all(tmp_path), expected)


KILLED = """
import resource, signal, sys
import numpy as np
import hijax_params as hp

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
hp.save_weights(sys.argv[1], {"a": np.ones(4), "b": np.ones(50_000)}, max_shard_size=32)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")
def test_a_process_killed_in_its_second_shard_leaves_the_earlier_checkpoint(tmp_path):
    hp.save_weights(tmp_path, OLD, max_shard_size=32)
    child = subprocess.run([sys.executable, "-B", "-c", KILLED, str(tmp_path)], timeout=300, check=False)
    assert child.returncode == -signal.SIGXFSZ
    assert len([file.unlink() for file in tmp_path.glob(".model*.tmp")]) == 2
    assert_same(read_all(tmp_path), OLD)


TWO_HOSTS = """
import functools, sys
import jax
import numpy as np
from jaxlib import _jax
import hijax_params as hp

address, process, folder = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize(
    address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("host", "device"))
specs = {"whole": jax.P(), "local": jax.P("device"), "spread": jax.P("host")}
like = {name: jax.ShapeDtypeStruct((4,), "float32", sharding=jax.NamedSharding(mesh, x)) for name, x in specs.items()}
tree = hp.freeze(hp.load_weights(like, dict.fromkeys(like, np.arange(4, dtype="f4"))))
spread = tree.pop("spread")
hp.save(f"{folder}/{process}.safetensors", tree)
hp.save_weights(f"{folder}/weights", tree, max_shard_size=16)
try:
    hp.save(f"{folder}/spread.safetensors", spread)
except ValueError as error:
    print(error)
jax.distributed.shutdown()
"""


def test_arrays_that_each_host_has_whole_are_saved_by_either(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = ([sys.executable, "-c", TWO_HOSTS, address, str(i), str(tmp_path)] for i in range(2))
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert all("spread over several hosts" in output for output in outputs)
    files = [safetensors.numpy.load_file(tmp_path / f"{i}.safetensors") for i in range(2)]
    assert_same(
        [*files, read_all(tmp_path / "weights")], [dict.fromkeys(["whole", "local"], np.arange(4, dtype="f4"))] * 3
    )
