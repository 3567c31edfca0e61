"""Two `jax.distributed` processes on loopback get what one process gets. Run as a script, this file is one of them."""

import functools
import json
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxlib import _jax

import hijax_params as hp


def train(devices):
    """Freeze, mask, train and prune on `devices`, and return the outcome as lists and numbers."""
    mesh = jax.make_mesh((len(devices),), ("x",), (AxisType.Auto,), devices=devices)
    split, whole = (NamedSharding(mesh, spec) for spec in (PartitionSpec("x"), PartitionSpec()))
    x, *weights = np.random.default_rng(0).normal(size=(4, 8, 8)).astype(np.float32)
    params = {
        name: jax.make_array_from_callback(w.shape, split, w.__getitem__)
        for name, w in zip(("frozen", "masked", "pruned"), weights, strict=True)
    }
    params = hp.wrap(hp.wrap(hp.freeze(params, "frozen"), "masked", mask=x > 0), "pruned", dynamic_mask=True)
    tx = hp.optimizer(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9)))

    def step(carry, sparsity):
        params, state = carry
        params = hp.pruning.apply(params, hp.pruning.magnitude(params, sparsity, where="pruned"))
        grads = jax.grad(lambda p: jnp.mean((x @ p["frozen"] @ p["masked"] @ p["pruned"]) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    params, state = jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), jnp.array([0, 0.25, 0.5]))[0])(params)
    assert all(leaf.sharding.is_equivalent_to(split, 2) for leaf in jax.tree.leaves((params, state)) if leaf.ndim)
    values = jax.jit(hp.unwrap, out_shardings=whole)(params)
    counts = hp.summary(params)
    return {name: value.tolist() for name, value in values.items()} | {"counts": [counts.held, counts.pruned]}


def test_two_processes_agree_with_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, __file__, f"127.0.0.1:{port}"]
    workers = [subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, text=True) for i in range(2)]
    try:
        expected = train(jax.devices()[:1])
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert expected["counts"][1] == 32
    for output in outputs:
        (result,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
        for name, value in expected.items():
            np.testing.assert_allclose(result[name], value, rtol=1e-4, err_msg=name)


if __name__ == "__main__":
    address, process = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would listen on the address of the host's name, and JAX has no setting for another.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    print(json.dumps(train(jax.devices())), flush=True)
    jax.distributed.shutdown()
