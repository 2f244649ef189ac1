"""What the two fine-tuning scripts share: their options, and a model's files other than weights."""

import argparse
import pathlib

import huggingface_hub
import numpy as np
import tokenizers

SETTINGS = ("config.json", "tokenizer.json")


def fetch(name):
    """The folder of a model: `name` itself, or a download from the Hugging Face hub."""
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    for file in SETTINGS:
        huggingface_hub.hf_hub_download(name, file)
    return pathlib.Path(huggingface_hub.hf_hub_download(name, "model.safetensors")).parent


def copy_settings(source, folder):
    for file in SETTINGS:
        (folder / file).write_bytes((source / file).read_bytes())


def read_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0.


def read_tokens(file, tokenizer):
    return np.array(tokenizer.encode(file.read_text("utf-8-sig")).ids, np.int32)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def existing_file(text):
    if not pathlib.Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return pathlib.Path(text)


def common_parser(docstring, *, model, output):
    parser = argparse.ArgumentParser(
        description=docstring.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("text", type=existing_file, help="a UTF-8 text file")
    add("--output", type=pathlib.Path, default=output, help="a folder that all hosts share")
    add("--model", default=model, help="a model of this kind on the hub, or a folder")
    add("--length", type=positive, default=128, help="tokens in a row")
    add("--batch-size", type=positive, default=8, help="rows in a batch, over all replicas")
    add("--steps", type=positive, help="stop after this many steps")
    add("--learning-rate", type=float, default=5e-5, help="the highest that AdamW uses")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="to compute in")
    add("--cpu-devices", type=positive, help="devices to simulate where there is no accelerator")
    return parser
