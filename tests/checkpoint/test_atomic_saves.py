"""After a kill, a full disk or a second writer, one whole save opens. A save changes nothing outside its own path."""

import builtins
import errno
import json
import os
import pathlib
import random
import signal
import socket
import stat
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
from checkpoint_helpers import assert_same, at_each_step, read_all
from helpers import IS_LONG

import hijax_params as hp
from hijax_params._files.external.peft import folder as folders
from hijax_params._files.tensors import Tensor

SIZES = {"one file": None, "two shards": 32, "three shards": 16}
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def version(number):
    """Each tensor tells which save it is from. In 64 bits they load as NumPy arrays, which is quick."""
    return {name: np.array([number, i], np.int64) for i, name in enumerate("abc")}


def version_in(tensors):
    number = int(tensors["a"][0])
    assert_same(dict(tensors), version(number))
    return number


def save_pair(folder, number, config):
    tensors = {name: Tensor("int64", x.shape, x.view) for name, x in version(number).items()}
    folders.write(folder, tensors, {}, config)


def read_pair(folder):
    with folders.opened(folder / WEIGHTS, folder / CONFIG, str(folder)) as (source, config, _):
        return version_in({name: tensor.fetch() for name, tensor in source.tensors.items()}), config


@pytest.fixture
def bucket(monkeypatch):
    """A file system with no more than NFS and bucket mounts have in common: no links, locks, modes or moved folders."""

    def unsupported(*args, **kwargs):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def files_only(call):
        def checked(source, target):
            if os.path.isdir(source):
                raise OSError(errno.EMFILE, "Too many open files")  # as gcsfuse says it
            call(source, target)

        return checked

    for name in ("os.link", "os.symlink", "os.chmod", "fcntl.flock", "fcntl.lockf"):
        monkeypatch.setattr(name, unsupported)
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only(getattr(os, name)))
    monkeypatch.setattr(os, "fsync", lambda fd: unsupported() if stat.S_ISDIR(os.fstat(fd).st_mode) else None)
    monkeypatch.setattr("shutil.copystat", lambda *args, **kwargs: None)  # for the tests' own copies


# Kills and full disks


@pytest.mark.parametrize("before", SIZES)
@pytest.mark.parametrize("after", SIZES)
def test_a_kill_at_any_step_leaves_one_whole_checkpoint(tmp_path, bucket, before, after):
    """What a kill leaves is what the folder holds at that moment, so it is copied before each system call."""
    folder = tmp_path / "model"
    hp.save_weights(folder, version(1), max_shard_size=SIZES[before])
    copies = at_each_step(folder, lambda: hp.save_weights(folder, version(2), max_shard_size=SIZES[after]))
    seen = [version_in(read_all(copy)) for copy in copies]
    assert seen == sorted(seen) and set(seen) == {1, 2}
    assert [version_in(hp.load(copy)) for copy in copies] == seen
    assert len(os.listdir(folder)) == {"one file": 1, "two shards": 3, "three shards": 4}[after]
    for copy in copies:
        hp.save_weights(copy, version(3), max_shard_size=SIZES[before])
        assert version_in(read_all(copy)) == 3


@pytest.mark.parametrize("writer", ["ours", "another tool"])
@pytest.mark.parametrize("alpha", [1, 2], ids=["same config", "new config"])
def test_a_kill_at_any_step_leaves_weights_with_their_own_config(tmp_path, bucket, writer, alpha):
    folder, configs = tmp_path / "adapter", {1: {"alpha": 1}, 2: {"alpha": alpha}}
    save_pair(folder, 1, configs[1])
    if writer != "ours":
        safetensors.numpy.save_file(version(1), tmp_path / WEIGHTS)
        (tmp_path / WEIGHTS).replace(folder / WEIGHTS)
    seen = []
    for copy in at_each_step(folder, lambda: save_pair(folder, 2, configs[2])):
        number, config = read_pair(copy)
        assert config == configs[number]
        if alpha == 1 or (copy / CONFIG).exists():  # other tools find that config or none
            assert json.loads((copy / CONFIG).read_text()) == config
        seen.append(number)
    assert seen == sorted(seen) and set(seen) == {1, 2}
    assert sorted(os.listdir(folder)) == [CONFIG, WEIGHTS]


SAVERS = {
    "save": (lambda folder, n: hp.save(folder / "run", version(n)), lambda folder: version_in(hp.load(folder / "run"))),
    "shards": (
        lambda folder, n: hp.save_weights(folder, version(n), max_shard_size=16),
        lambda folder: version_in(read_all(folder)),
    ),
    "weights and config": (lambda folder, n: save_pair(folder, n, {"n": n}), lambda folder: read_pair(folder)[1]["n"]),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_at_any_step_leaves_one_whole_save_and_no_other_files(tmp_path, bucket, monkeypatch, saver, call):
    (save, read), real, failures = SAVERS[saver], getattr(os, call), 0
    for failing in range(9):
        save(tmp_path, 1)
        count, calls = len(os.listdir(tmp_path)), iter(range(100))

        def fail_once(*args, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail_once)
            try:
                save(tmp_path, 2)
                expected = 2
            except OSError as error:
                assert "nothing was saved" in str(error)
                expected, failures = 1, failures + 1
        assert (read(tmp_path), len(os.listdir(tmp_path))) == (expected, count)
    assert failures


def test_an_interrupt_just_after_the_index_is_renamed_keeps_the_new_shards(tmp_path, monkeypatch):
    def interrupted(source, target, replace=os.replace):
        replace(source, target)
        if target.suffix == ".json":
            raise KeyboardInterrupt

    hp.save_weights(tmp_path, version(1), max_shard_size=16)
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hp.save_weights(tmp_path, version(2), max_shard_size=16)
    assert version_in(read_all(tmp_path)) == 2


KILLED = """
import errno, os, resource, signal, sys
import numpy as np
import hijax_params as hp

folder, tree = sys.argv[1], {"a": np.ones(4), "b": np.ones(50_000)}
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    hp.save(f"{folder}/run", tree)  # Python ignores SIGXFSZ, so the write fails as it does on a full disk
except OSError as error:
    print(errno.errorcode[error.errno], os.path.basename(error.filename), len(os.listdir(folder)), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
hp.save_weights(folder, tree, max_shard_size=32)  # and now the kernel kills the process in its second shard
"""


@pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")
def test_a_real_write_error_and_a_real_kill_leave_the_earlier_files_whole(tmp_path):
    hp.save(tmp_path / "run", version(1))
    hp.save_weights(tmp_path, version(1), max_shard_size=32)
    command = [sys.executable, "-B", "-c", KILLED, str(tmp_path)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert child.stdout.split() == ["EFBIG", "run", "4"], child.stderr
    assert child.returncode == -signal.SIGXFSZ
    assert max(file.stat().st_size for file in tmp_path.glob(".model*.tmp")) == 100_000
    assert version_in(hp.load(tmp_path / "run")) == version_in(read_all(tmp_path)) == 1


# Several writers, and readers between them


def interleaved(jobs, seed):
    """The results of `jobs`, which run one at a time and change places at random before calls of the file system."""
    rng, turns = random.Random(seed), [threading.Semaphore(0) for _ in jobs]
    running, results, local = list(range(len(jobs))), {}, threading.local()
    eagerness = rng.choice([0.05, 0.2, 0.6])

    def yielding(call):
        def switch(*args, **kwargs):
            if hasattr(local, "job") and rng.random() < eagerness:
                turns[rng.choice(running)].release()
                turns[local.job].acquire()
            return call(*args, **kwargs)

        return switch

    def work(job):
        local.job = job
        turns[job].acquire()
        try:
            results[job] = jobs[job]()
        except Exception as error:
            results[job] = error
        running.remove(job)
        if running:
            turns[rng.choice(running)].release()

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(builtins, "open"), *((os, x) for x in ("open", "replace", "unlink", "stat", "lstat"))]:
            patch.setattr(owner, name, yielding(getattr(owner, name)))
        threads = [threading.Thread(target=work, args=[job], daemon=True) for job in running]
        for thread in threads:
            thread.start()
        turns[rng.choice(running)].release()
        for thread in threads:
            thread.join(60)
    return [results[job] for job in range(len(jobs))]


SEEDS = range(1000) if IS_LONG else [*range(25), 550]  # with the last, a reader meets a shard that is only reserved


@pytest.mark.parametrize(
    ("first", "sizes"),
    [(False, [16] * 4), (16, [16, 16, 32, 32]), (16, [None, 16]), (None, [None, 16])],
    ids=["into an empty folder", "over shards", "both forms over shards", "both forms over one file"],
)
def test_writers_without_locks_leave_one_whole_checkpoint_and_a_reader_gets_no_mixture(tmp_path, bucket, first, sizes):
    for seed in SEEDS:
        folder = tmp_path / str(seed)
        if first is not False:
            hp.save_weights(folder, version(9), max_shard_size=first)
        jobs = [partial(hp.save_weights, folder, version(n), max_shard_size=size) for n, size in enumerate(sizes)]
        *saved, read = interleaved([*jobs, partial(hp.load, folder)], seed)
        assert saved == [None] * len(sizes), seed
        assert version_in(read_all(folder)) in range(len(sizes)), seed
        if isinstance(read, dict):
            version_in(read)
        elif "another process replaced it" not in str(read):
            assert isinstance(read, FileNotFoundError) and (first is False or None in sizes), seed


def test_a_reader_beside_a_writer_gets_weights_with_their_own_config(tmp_path, bucket):
    for seed in SEEDS:
        save_pair(folder := tmp_path / str(seed), 1, {"n": 1})
        _, read = interleaved([partial(save_pair, folder, 2, {"n": 2}), partial(read_pair, folder)], seed)
        assert read in [(1, {"n": 1}), (2, {"n": 2})], seed


def test_writers_with_different_configs_leave_a_matching_pair(tmp_path, bucket):
    for seed in SEEDS:
        save_pair(folder := tmp_path / str(seed), 9, {"n": 9})
        jobs = [partial(save_pair, folder, n, {"n": n}) for n in range(3)]
        assert interleaved(jobs, seed) == [None] * 3, seed
        assert json.loads((folder / CONFIG).read_text()) == {"n": read_pair(folder)[0]} != {"n": 9}, seed


@pytest.mark.parametrize("at", range(4))
def test_a_save_in_place_between_two_opens_of_a_load_gives_one_save(tmp_path, monkeypatch, at):
    """Other tools give the shards of every save the same names."""
    hp.save_weights(ours := tmp_path / "ours", version(1), max_shard_size=16)
    hp.save_weights(theirs := tmp_path / "theirs", version(2), max_shard_size=16)
    opens = iter(range(100))

    def open_after_a_save(*args, real=open, **kwargs):
        if next(opens) == at + 1:
            for file in sorted(theirs.iterdir()):
                file.replace(ours / file.name)
        return real(*args, **kwargs)

    monkeypatch.setattr(builtins, "open", open_after_a_save)
    assert version_in(hp.load(ours)) == 2


# What a save may touch


@pytest.mark.skipif(os.name != "posix", reason="needs links")
@pytest.mark.parametrize("saver", [*SAVERS, "one file"])
def test_a_link_into_a_download_cache_is_replaced_and_not_written_through(tmp_path, saver):
    save, read = SAVERS.get(saver, (lambda folder, n: hp.save_weights(folder, version(n)), SAVERS["shards"][1]))
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    save(blobs, 1)
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(f"../blobs/{file.name}")
    assert read(snapshot) == 1
    save(snapshot, 2)
    assert (read(blobs), read(snapshot)) == (1, 2)


def test_only_shards_of_its_own_name_and_folder_are_deleted(tmp_path):
    others = ["kept.safetensors", "ema-00001-of-00002.safetensors", "old/model-00001-of-00002.safetensors"]
    (tmp_path / "old").mkdir()
    for name in others:
        (tmp_path / name).touch()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(others))}))
    hp.save_weights(tmp_path, version(1), max_shard_size=16)
    assert all((tmp_path / name).exists() for name in others)


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_saving_again_keeps_the_permissions(tmp_path):
    hp.save(path := tmp_path / "run", 1)
    path.chmod(0o640)
    hp.save(path, 2)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("url", ["gs://bucket/run", pathlib.Path("s3://bucket/run"), b"hf://org/model"], ids=repr)
def test_a_url_is_refused_by_name(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    tree = {"w": np.ones((2, 3), "f4")}
    for call in [
        lambda: hp.save(url, tree),
        lambda: hp.save("run", tree, base=url),
        lambda: hp.save_weights(url, tree),
        lambda: hp.save_adapter(url, tree),
        lambda: hp.load(url),
        lambda: hp.load_weights(tree, url),
        lambda: hp.load_adapter(tree, url),
    ]:
        with pytest.raises(ValueError, match="is a URL.*mounted bucket"):
            call()
    assert os.listdir(tmp_path) == []


def test_a_path_that_cannot_be_a_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=f"{tmp_path.name}.*not a regular file"):
        hp.save(tmp_path, 1)
    with pytest.raises(FileNotFoundError, match="nothing was saved.*nowhere.model'"):
        hp.save(tmp_path / "nowhere" / "model", 1)


# Several processes

TWO_HOSTS = """
import functools, os, sys, time, warnings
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
os.chdir(folder)
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("host", "device"))
specs = {"whole": jax.P(), "local": jax.P("device"), "spread": jax.P("host")}
like = {name: jax.ShapeDtypeStruct((4,), "float32", sharding=jax.NamedSharding(mesh, x)) for name, x in specs.items()}
everything = hp.freeze(hp.load_weights(like, dict.fromkeys(like, np.arange(4, dtype="f4"))))
tree = {name: everything[name] for name in ("whole", "local")}

def slow_replace(source, target, replace=os.replace):
    time.sleep(0.1)
    replace(source, target)
    print("wrote", target)

os.replace, replace = slow_replace, os.replace
hp.save("run", tree)
assert hp.load("run")["whole"].frozen
hp.save_weights("weights", tree, max_shard_size=16)
assert hp.load("weights")["local"].tolist() == [0, 1, 2, 3]
hp.save(f"own{process}", tree)
if process == "0":
    hp.save("alone", tree)
os.replace = replace
try:
    hp.save("spread", everything)
except ValueError as error:
    assert "spread over several hosts" in str(error) and "Orbax" in str(error)

import orbax.checkpoint as ocp

warnings.simplefilter("ignore")
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(os.path.abspath("orbax"), hp.to_state(everything))
    checkpointer.wait_until_finished()
    spread = hp.from_state(checkpointer.restore(os.path.abspath("orbax")), like)["spread"]
assert spread.frozen and spread.sharding.is_equivalent_to(like["spread"].sharding, 1)
print("holds", spread.raw.addressable_data(0).tolist())
jax.distributed.shutdown()
"""


def test_one_process_writes_and_both_find_the_files_and_orbax_takes_what_spans_them(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = ([sys.executable, "-c", TWO_HOSTS, address, str(i), str(tmp_path)] for i in range(2))
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert "holds [0.0, 1.0]" in outputs[0] and "holds [2.0, 3.0]" in outputs[1]
    written = [line.split()[1] for line in "".join(outputs).splitlines() if line.startswith("wrote")]
    shards = [f"weights/{name}" for name in os.listdir(tmp_path / "weights")]
    assert sorted(written) == sorted(["run", "own0", "own1", "alone", *shards]) and len(shards) == 3
    assert not (tmp_path / "spread").exists()


@pytest.mark.parametrize("outcome", ["failed", "files that this host does not see"])
def test_a_process_that_does_not_see_the_files_of_another_writes_them_itself(tmp_path, monkeypatch, outcome):
    hp.save(tmp_path / "run", version(1))
    store = {"has_peers": lambda: True, "try_set": lambda key, value: False, "wait_for": lambda key: outcome}
    for name, function in store.items():
        monkeypatch.setattr(f"hijax_params._jax.distributed.{name}", function)
    hp.save(tmp_path / "run", version(2))
    assert version_in(hp.load(tmp_path / "run")) == 2
