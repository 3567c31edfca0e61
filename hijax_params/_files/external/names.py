"""The names of weights, and what the conventions of Flax, Haiku, PyTorch and transformers let us read from them.

A name that a framework has fixed is a fact. A name that only resembles one may cause an error, and decides no number.
In all names and paths, `.` and `/` are the same.
"""

from __future__ import annotations

import re

KERNELS, TABLES = ("kernel", "w"), ("embedding", "embeddings")  # Flax's and Haiku's weights, with the inputs first
EXPERTS = ["gate_up_proj", "down_proj"]  # in the order in which transformers defines them
# transformers gives these names only to tables, and those below to GPT-2's `Conv1D`, which has its inputs first.
_EMBEDDINGS = re.compile(r"embed_(tokens|in|positions)|w[tp]e|shared|(word|tok|position|token_type)_embeddings")
_CONV1D = ("c_attn", "c_fc", "c_proj", "q_attn")


def dotted(path: str) -> str:
    return path.replace("/", ".")


def last_key(name: str) -> str:
    return dotted(name).rpartition(".")[2]


def parent(name: str) -> str:
    return dotted(name).rpartition(".")[0]


def module_of(name: str) -> str:
    """The module whose weight has this name. A name with no such ending is taken to be the module's own."""
    return parent(name) if parent(name) and last_key(name) in ("weight", *KERNELS, *TABLES) else name


def is_named_as_table(name: str) -> bool:
    return last_key(name) in TABLES or bool(_EMBEDDINGS.fullmatch(last_key(module_of(name))))


def resembles_table(name: str) -> bool:
    return is_named_as_table(name) or bool(re.search("embed|table", last_key(module_of(name))))


def is_named_as_conv1d(name: str) -> bool:
    return last_key(module_of(name)) in _CONV1D
