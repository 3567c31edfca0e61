"""Adapter files against PEFT itself, in both directions, on random small models. This is part of `make test-torch`.

Each draw must give PEFT's weights or one of our errors. A draw that raises is tried again with the facts that the error
asks for, and must then give PEFT's weights, unless PEFT cannot express it.
"""

import collections
import copy
import json
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import IS_LONG

import hijax_params as hp

DRAWS, WORDS, KEY = 1000 if IS_LONG else 200, 6, jax.random.key(0, impl="rbg")
NAMES = ["proj", "block.proj", "block.inner.proj", "q_proj", "block.q_proj", "Dense_0", "Block_0.Dense_0", "out"]
ODD_NAMES = ["patch_embedding", "block.embed_out", "c_proj", "table"]
nn = torch.nn


class Model(transformers.PreTrainedModel):
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, modules, tied):
        super().__init__(transformers.PretrainedConfig(tie_word_embeddings=tied))
        for name, module in modules.items():
            parent = self
            for key in name.split(".")[:-1]:
                if not hasattr(parent, key):
                    parent.add_module(key, nn.Module())
                parent = getattr(parent, key)
            parent.add_module(name.split(".")[-1], module)
        if tied:
            self.lm_head.weight = self.embed_tokens.weight

    def get_input_embeddings(self):
        return self.embed_tokens

    def get_output_embeddings(self):
        return self.lm_head


class Experts(nn.Module):
    def __init__(self, width, hidden, is_transposed):
        super().__init__()
        self.is_transposed = is_transposed
        for name, shape in (("gate_up_proj", (2 * hidden, width)), ("down_proj", (width, hidden))):
            setattr(self, name, nn.Parameter(torch.randn(3, *(shape[::-1] if is_transposed else shape))))


class Draw:
    """An ordinary model has usual names and one kind of linear layer. The others mix all kinds."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.rng = rng = random.Random(seed)
        self.is_ordinary, self.is_flax, self.tied = seed % 3 != 0, rng.random() < 0.4, rng.random() < 0.4
        is_gpt2, width = self.is_ordinary and rng.random() < 0.2, rng.choice([4, WORDS])
        kinds = ["linear"] * 3 + ["conv"] + ([] if self.is_ordinary else ["conv1d", "conv1d", "table"])
        names = rng.sample(NAMES + ([] if self.is_ordinary else ODD_NAMES), rng.randint(2, 4))
        names = ["c_proj", "block.c_proj", "block.c_fc"] if is_gpt2 else names
        modules = {name: self.layer("conv1d" if is_gpt2 else rng.choice(kinds)) for name in names}
        if any(isinstance(module, transformers.Conv1D) for module in modules.values()):
            modules["c_attn"] = transformers.Conv1D(12, 4)  # each model that has such layers has this one
        modules |= {"embed_tokens": nn.Embedding(WORDS, width), "lm_head": nn.Linear(width, WORDS, bias=False)}
        if not is_gpt2 and rng.random() < 0.25:
            modules["block.experts"] = Experts(4, rng.choice([2, 3, 4]), rng.random() < 0.5)
        self.modules = dict(rng.sample(sorted(modules.items()), len(modules)))
        self.model = Model(self.modules, self.tied)
        randomize(self.model.parameters())
        self.paths = {name: self.path(name) for name in self.model.state_dict()}
        patterns = {self.paths[name]: x for name in self.paths if (x := self.pattern(name))}
        self.layout = {"rename": self.paths, "transpose": patterns or None} if self.is_flax else {}

    def layer(self, kind):
        inputs, outputs = self.rng.choice([(4, 4), (4, 4), (4, 6), (6, 4)])
        if kind == "conv":
            return self.rng.choice([nn.Conv1d(inputs, outputs, 1), nn.Conv2d(inputs, outputs, (2, 3))])
        if kind == "linear":
            return nn.Linear(inputs, outputs, bias=self.rng.random() < 0.5)
        return transformers.Conv1D(outputs, inputs) if kind == "conv1d" else nn.Embedding(inputs, outputs)

    def module(self, name):
        return self.modules[name.rpartition(".")[0]]

    def path(self, name):
        if not self.is_flax:
            return name
        key = "embedding" if isinstance(self.module(name), nn.Embedding) else "kernel"
        return name.replace(".weight", f".{key}").replace(".", "/")

    def pattern(self, name):
        """Flax has the inputs first. A tied head has the table's layout."""
        if not self.is_flax or not name.endswith(".weight") or (self.tied and name == "lm_head.weight"):
            return None
        patterns = {nn.Linear: "i o -> o i", nn.Conv1d: "w i o -> o i w", nn.Conv2d: "h w i o -> o i h w"}
        return patterns.get(type(self.module(name)))

    def in_axes(self, name):
        module, ndim = self.module(name), self.model.state_dict()[name].ndim
        if isinstance(module, Experts):
            return 1 if module.is_transposed else 2
        is_first = self.pattern(name) or isinstance(module, nn.Embedding | transformers.Conv1D)
        return tuple(range(ndim - 1)) if is_first else tuple(range(1, ndim))

    def facts(self):
        return {self.paths[name]: self.in_axes(name) for name in self.paths if not name.endswith("bias")}

    def base(self):
        tree = {}
        for name, x in self.model.state_dict().items():
            tree[self.paths[name]] = jnp.asarray(np.einsum("->".join(self.letters(name)[::-1]), x.numpy()))
        if self.tied:
            tree = hp.tie(tree, self.paths["lm_head.weight"], to=self.paths["embed_tokens.weight"])
        return hp.freeze(tree)

    def letters(self, name):
        return (self.pattern(name) or "...->...").replace(" ", "").split("->")

    def values(self, tree):
        tree = hp.unwrap(tree)
        return {name: np.einsum("->".join(self.letters(name)), tree[path]) for name, path in self.paths.items()}

    def roles(self):
        """The modules to adapt, those to save whole, and the rows of the table that train."""
        rng, plain = self.rng, [name for name in self.modules if name != "block.experts"]
        inner = [name for name in plain if name not in ("embed_tokens", "lm_head")]
        adapted = rng.sample(inner, rng.randint(1, len(inner)))
        adapted += [name for name in ("embed_tokens", "lm_head") if rng.random() < 0.25]
        whole = [name for name in plain if name not in adapted and rng.random() < 0.2]
        has_rows = not {"embed_tokens", "lm_head"} & {*adapted, *whole} and rng.random() < 0.4
        return adapted, whole, rng.sample(range(WORDS), 2) if has_rows else None


def randomize(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter.normal_()


def weights_of(model):
    """PEFT's merged weights. It merges a tied table and head into one array, so those two are read by calling them."""
    with torch.no_grad():
        table = model.eval().base_model.model.embed_tokens(torch.arange(WORDS))
        head = model.base_model.model.lm_head(torch.eye(table.shape[1])).T
        merged = model.merge_and_unload().state_dict() | {"embed_tokens.weight": table, "lm_head.weight": head}
    return {name: x.numpy() for name, x in merged.items()}


def assert_agree(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-4, err_msg=name)


def attempt(call, facts):
    """The result, or None if PEFT cannot express it, and how it came."""
    try:
        return call(), "right"
    except ValueError as error:
        if "PEFT cannot express" in str(error):
            return None, "refused"
        if not any(f"{name}=" in str(error) for name in facts):
            raise
    try:
        return call(**facts), "asked"
    except ValueError as error:
        if "PEFT cannot express" not in str(error):
            raise
        return None, "refused"


def from_peft(draw, folder):
    rng, (adapted, whole, rows) = draw.rng, draw.roles()
    has_experts = "block.experts" in draw.modules
    whole = [name for name in whole if not any(other.endswith(f".{name}") for other in draw.modules)]
    parameters = rng.choice(
        [["gate_up_proj", "down_proj"], ["experts.down_proj", "experts.gate_up_proj"], ["down_proj"]]
    )
    config = peft.LoraConfig(
        r=rng.choice([1, 2]),
        lora_alpha=rng.choice([1, 3]),
        target_modules="|".join(adapted),
        target_parameters=parameters if has_experts else None,
        modules_to_save=whole or None,
        trainable_token_indices=rng.choice([rows, rows and {"embed_tokens": rows}]),
        rank_pattern=rng.choice([{}, {"proj": 3}, {"down_proj": 3}]),
        alpha_pattern=rng.choice([{}, {"^Dense_0": 5}, {r"block\..*": 0.5}]),
        use_rslora=rng.random() < 0.2,
        use_dora=not has_experts and rng.random() < 0.3,
        bias=rng.choice(["none", "none", "all", "lora_only"]),
        ensure_weight_tying=rng.random() < 0.3 and not ("embed_tokens" in whole and "lm_head" in adapted),
    )
    base, model = draw.base(), peft.get_peft_model(copy.deepcopy(draw.model), config)
    randomize(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(folder)
    tree, outcome = attempt(lambda **x: hp.load_adapter(base, folder, **draw.layout, **x), {"in_axes": draw.facts()})
    assert_agree(draw.values(tree), weights_of(model))
    return outcome


def to_peft(draw, folder):
    rng, (adapted, whole, rows) = draw.rng, draw.roles()
    names = [f"{name}.weight" for name in adapted]
    names += [name for name in draw.paths if "experts" in name and rng.random() < 0.8]
    tree, dora = draw.base(), rng.random() < 0.3 and "block.experts" not in draw.modules
    for name in names:
        is_told = (draw.is_ordinary and not name.endswith("embed_tokens.weight")) or rng.random() < 0.5
        options = {"rank": rng.choice([1, 2, 2]), "alpha": rng.choice([1, 3, 16]), "dora": dora}
        options |= {"in_axes": draw.in_axes(name) if is_told else None, "stacked": int("experts" in name)}
        if draw.tied and name == "lm_head.weight" and ("embed_tokens" in adapted or not is_told):
            continue
        tree = hp.lora(tree, draw.paths[name], key=KEY, **options)
    saved = [name for name in draw.paths if name.rpartition(".")[0] in whole and rng.random() < 0.8]
    saved += [name for name in draw.paths if name.endswith("bias") and rng.random() < 0.2]
    saved = [draw.paths[name] for name in saved]
    if trained := [path for path in saved if not isinstance(tree[path], hp.Derived)]:
        tree = hp.unfreeze(tree, trained)
    if rows:
        tree = hp.unfreeze(tree, draw.paths["embed_tokens.weight"], index=np.array(rows))
    tree = hp.map(lambda x: jnp.asarray(np.random.default_rng(rng.getrandbits(32)).normal(size=x.shape), x.dtype), tree)

    def save(**facts):
        with warnings.catch_warnings(action="error"):
            hp.save_adapter(folder, tree, modules_to_save=saved or None, **draw.layout, **facts)

    tables = [draw.paths[f"{name}.weight"] for name, module in draw.modules.items() if isinstance(module, nn.Embedding)]
    _, outcome = attempt(save, {"in_axes": draw.facts(), "embeddings": tables})
    if outcome != "refused":
        config = json.loads((folder / "adapter_config.json").read_text())
        assert not config["rank_pattern"] and not config["alpha_pattern"]
        assert_agree(draw.values(tree), weights_of(peft.PeftModel.from_pretrained(copy.deepcopy(draw.model), folder)))
        back = hp.load_adapter(draw.base(), folder, **draw.layout)
        assert_agree(draw.values(back), draw.values(tree))
        is_untied = draw.tied and "lm_head" in whole and "embed_tokens" in adapted
        assert is_untied or hp.summary(back).trainable == hp.summary(tree).trainable
    return outcome


@pytest.mark.filterwarnings("ignore:::peft", "ignore:::transformers")
@pytest.mark.parametrize("direction", [from_peft, to_peft])
def test_a_random_adapter_gives_pefts_weights_or_one_of_our_errors(tmp_path, capsys, direction):
    counts = {True: collections.Counter(), False: collections.Counter()}
    for seed in range(DRAWS):
        draw = Draw(seed)
        try:
            counts[draw.is_ordinary][direction(draw, tmp_path / str(seed))] += 1
        except Exception as error:
            error.add_note(f"with seed {seed}: {draw.modules}")
            raise
    shares = {key: 1 - found["right"] / found.total() for key, found in counts.items()}
    with capsys.disabled():
        for key, found in counts.items():
            print(f"\n{direction.__name__}, {'ordinary' if key else 'mixed'}: {shares[key]:.0%} errors, {dict(found)}")
    assert shares[True] < 0.1
