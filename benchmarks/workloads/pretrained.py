"""Load pretrained models from Hugging Face. The first run downloads them."""

import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (lets NumPy read bfloat16 weights)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

PROMPT = "The lighthouse keeper climbed the stairs at dusk, and from the top he could see"


class Checkpoint(NamedTuple):
    config: dict
    tokenizer: Tokenizer
    weights: dict[str, np.ndarray]  # in float32


def load_checkpoint(model: str) -> Checkpoint:
    download = partial(hf_hub_download, model)
    stored = load_file(download("model.safetensors"))
    return Checkpoint(
        json.loads(Path(download("config.json")).read_text("utf-8")),
        Tokenizer.from_file(download("tokenizer.json")).compile(),
        {name: weight.astype(np.float32) for name, weight in stored.items()},
    )
