"""The options, the model's files and the text of `examples/lora.py`. The options are checked before any download."""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from examples.llama import Llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("lora.txt")
QUESTION = "Question: What is a quillomere?\nAnswer:"
BESIDE_THE_WEIGHTS = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
BATCH, LENGTH = 4, 64  # the windows of text in a step, and the tokens to predict in each


class Text:
    """A text as windows of tokens. Its last eighth is kept out of training."""

    def __init__(self, text, tokenizer):
        self.tokenizer = tokenizer
        self.opening = tokenizer.encode("").ids  # some models expect a special token first
        self.ids = tokenizer.encode(text, add_special_tokens=False).ids
        self.split = len(self.ids) - len(self.ids) // 8
        if len(self.ids) < 2 * LENGTH:
            raise ValueError(f"the text has {len(self.ids)} tokens, but it needs {2 * LENGTH}. Pass a longer --text.")

    def batch(self, step):
        """Windows at random places. They depend only on `step`, so a resumed run sees the same ones."""
        return self._windows(np.random.default_rng(step).integers(self.split - LENGTH, size=BATCH), LENGTH)

    def held_out(self):
        """Up to 16 windows, spread evenly over the part that is kept out."""
        length = min(LENGTH, len(self.ids) - self.split - 1)
        count = min(16, -(-(len(self.ids) - self.split - 1) // length))
        return self._windows(np.linspace(self.split, len(self.ids) - length - 1, count, dtype=int), length)

    def _windows(self, starts, length):
        return np.array([self.opening + self.ids[start : start + length + 1] for start in starts], np.int32)


def download():
    return Path(snapshot_download(MODEL, allow_patterns=["model*.safetensors*", "config.json", *BESIDE_THE_WEIGHTS]))


def read_tokenizer(folder):
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_buffer(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a tokenizer ({error}). Fetch the model again.") from error
    tokenizer.no_truncation()  # the file may ask for either
    tokenizer.no_padding()
    return tokenizer


def read_text(path):
    try:
        text = path.read_text("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it has zero bytes, as UTF-16 does). Save it as UTF-8.")
    if not text:
        raise ValueError(f"{path} is empty. Pass a file with the text to train on.")
    return text


def read(argv=None):
    """The options, with what they name. Bad input ends the program with one line that says what is wrong."""
    parser = argparse.ArgumentParser("python -m examples.lora", description="Fine-tune a Llama on a text file.")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help=f"a Llama in Hugging Face's layout ({MODEL})")
    parser.add_argument("--bits", type=int, choices=[4, 8, 32], help="for the base (its own codes if it has any, or 8)")
    parser.add_argument("--text", type=Path, metavar="FILE", default=TEXT, help="UTF-8 text to train on")
    parser.add_argument("--prompt", help="what the model continues, before and after (the text's first words)")
    parser.add_argument("--steps", type=int, default=60, help="the step at which training ends (%(default)s)")
    parser.add_argument("--out", type=Path, metavar="FOLDER", default="runs/lora", help="for results (%(default)s)")
    parser.add_argument("--resume", action="store_true", help="continue the run that is saved in --out")
    options = parser.parse_args(argv)
    try:
        return _with_inputs(options)
    except (OSError, ValueError) as error:
        reason = f"{error.filename}: {error.strerror}." if getattr(error, "filename", None) else error
        parser.exit(2, f"error: {reason}\n")


def _with_inputs(options):
    text, options.delta = read_text(options.text), options.out / "run.safetensors"
    if options.prompt is None:
        options.prompt = QUESTION if options.text == TEXT else " ".join(text.split(maxsplit=6)[:6])[:80]
    if not options.prompt.strip():
        raise ValueError("--prompt is empty. Pass the words for the model to continue.")
    if options.steps < 1:
        raise ValueError(f"--steps is {options.steps}, but it must be 1 or more.")
    if options.resume and not options.delta.is_file():
        raise ValueError(f"there is no {options.delta} to resume. Pass the --out of that run, or leave out --resume.")
    if options.model and options.model.resolve() == (options.out / "merged").resolve():
        raise ValueError(f"the merged model would replace its own base, {options.model}. Pass another --out.")

    options.folder = options.model or download()
    options.name = str(options.model.resolve()) if options.model else MODEL
    options.llama = Llama.from_config(options.folder / "config.json")
    tokenizer = read_tokenizer(options.folder)
    if (size := tokenizer.get_vocab_size()) > options.llama.vocab_size:  # JAX would clamp the ids beyond the table
        raise ValueError(
            f"{options.folder} has a tokenizer of {size} tokens for {options.llama.vocab_size} embeddings."
        )
    options.text = Text(text, tokenizer)
    options.out.mkdir(parents=True, exist_ok=True)
    return options
