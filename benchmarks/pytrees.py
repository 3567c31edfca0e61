"""The profile of the call overhead: what jit spends on taking pytrees apart and putting them together.

Run it with `python -m benchmarks.pytrees`.
"""

import dataclasses
import functools
import operator

import jax

import hijax_params as hp
from benchmarks import contenders
from benchmarks.timing import interleaved, print_table
from benchmarks.training import small_layers


class Smallest:
    """The least that a node written in Python can do."""

    __slots__ = ("flat",)


def smallest(aux, leaves):
    node = Smallest()
    node.flat = leaves, aux
    return node


jax.tree_util.register_pytree_node(Smallest, operator.attrgetter("flat"), smallest)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class Dataclass:
    value: jax.Array
    rules: object = dataclasses.field(default=None, metadata={"static": True})


def there_and_back(tree):
    leaves, treedef = jax.tree.flatten(tree)
    treedef.unflatten(leaves)


def main():
    job = small_layers()
    params, state = contenders.ours(job).carry
    arrays = hp.unwrap(params)
    trees = {
        "200 arrays": arrays,
        "200 of the smallest Python node": jax.tree.map(lambda x: smallest(None, (x,)), arrays),
        "200 Params": params,
        "200 `register_dataclass` nodes": jax.tree.map(Dataclass, arrays),
        "AdamW's state, by hand": contenders.by_hand(job).carry[1],
        "AdamW's state, ours": state,
        "AdamW's state, optax": contenders.with_optax(job).carry[1],
    }
    trips = {name: functools.partial(there_and_back, tree) for name, tree in trees.items()}
    seconds = interleaved(trips, rounds=201, calls=20)
    rows = [[name, f"{t / seconds['200 arrays']:.1f}", f"{t * 1e6:.0f}"] for name, t in seconds.items()]
    print_table(["flatten and unflatten", "ratio", "time (µs)"], rows)


if __name__ == "__main__":
    main()
