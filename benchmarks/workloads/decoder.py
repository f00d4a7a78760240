"""Greedy decoding and the benchmark cases that GPT-2 and SmolLM2 share."""

import argparse
import sys
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from ..case import Case, assert_close
from .comparison import TimedMatmul, generate_model_cases
from .layers import FUSED_LAYERS, NUMPY_LAYERS, LayerFunctions
from .pretrained import PROMPT, Checkpoint, load_checkpoint


class Decoder:
    MAX_POSITIONS: int

    def __init__(self, checkpoint: Checkpoint, layers: LayerFunctions) -> None:
        self.config, self.layers, self.matmul = checkpoint.config, layers, TimedMatmul()

    def compute_logits(self, tokens: list[int], start: int) -> np.ndarray:
        """Write `tokens` to the KV cache from position `start`. Return the next token's logits."""
        raise NotImplementedError

    def generate_tokens(self, tokens: list[int], start: int, count: int) -> list[int]:
        generated = []
        for _ in range(count):
            generated.append(int(self.compute_logits(tokens, start).argmax()))
            tokens, start = generated[-1:], start + len(tokens)
        return generated


def add_decoder_arguments(parser: argparse.ArgumentParser, default_model: str) -> None:
    parser.add_argument("--model", default=default_model)
    parser.add_argument("--prefill", type=int, default=512, help="tokens in the timed prompt")
    parser.add_argument("--decode", type=int, default=32, help="tokens to generate")


def generate_decoder_cases(cls: type[Decoder], options: argparse.Namespace) -> Iterator[Case]:
    @cache
    def load_models():
        """Return both models with the prompt in their KV caches, the prompt, and the new tokens."""
        checkpoint = load_checkpoint(options.model)
        prompt = checkpoint.tokenizer.encode(PROMPT).ids
        limits = {"prefill": cls.MAX_POSITIONS, "decode": cls.MAX_POSITIONS - len(prompt)}
        for option, limit in limits.items():
            if not 1 <= (value := getattr(options, option)) <= limit:
                sys.exit(f"--{option} must be from 1 to {limit}, got {value}")
        models = [cls(checkpoint, layers) for layers in (FUSED_LAYERS, NUMPY_LAYERS)]
        tokens, expected = (model.generate_tokens(prompt, 0, options.decode) for model in models)
        print(PROMPT + checkpoint.tokenizer.decode(tokens))
        assert tokens == expected, f"fastact generated {tokens}, but NumPy generated {expected}"
        return models, prompt, tokens

    def prepare_decode():
        models, prompt, _ = load_models()
        start = len(prompt) - 1
        return models, lambda model: model.generate_tokens(prompt[start:], start, options.decode)

    def prepare_prefill():
        models, prompt, generated = load_models()
        tokens = np.resize(prompt + generated, options.prefill)
        return models, lambda model: model.compute_logits(tokens, 0)

    verify = np.testing.assert_array_equal
    yield from generate_model_cases(f"decode {options.decode} tokens", prepare_decode, verify)
    verify = partial(assert_close, atol=1e-3)
    yield from generate_model_cases(f"prefill {options.prefill} tokens", prepare_prefill, verify)
