"""GPT-2 inference in NumPy with pretrained weights (350 MB), with and without fastact."""

import math
from functools import partial

import numpy as np

from .decoder import Decoder, add_decoder_arguments, generate_decoder_cases

MODEL = "distilbert/distilgpt2"
BLOCK_MODULES = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


class GPT2(Decoder):
    MAX_POSITIONS = 1024

    def __init__(self, checkpoint, layers):
        super().__init__(checkpoint, layers)
        weights = {name.removeprefix("transformer."): w for name, w in checkpoint.weights.items()}
        head_count, width = self.config["n_head"], self.config["n_embd"]
        head_dim = width // head_count

        def get_weight_and_bias(name):
            return weights[f"{name}.weight"], weights[f"{name}.bias"]

        # Fold the attention scale into the query projection.
        scale = np.float32([1 / math.sqrt(head_dim), 1, 1]).repeat(width)
        self.blocks = []
        for index in range(self.config["n_layer"]):
            norm, qkv, *rest = (get_weight_and_bias(f"h.{index}.{name}") for name in BLOCK_MODULES)
            kv_cache = np.zeros((2, head_count, self.MAX_POSITIONS, head_dim), np.float32)
            self.blocks.append((kv_cache, norm, [array * scale for array in qkv], *rest))
        self.token_embeddings = weights["wte.weight"]
        self.position_embeddings = weights["wpe.weight"]
        self.final_norm = get_weight_and_bias("ln_f")

    def compute_logits(self, tokens, start):
        layers, matmul, eps = self.layers, self.matmul, self.config["layer_norm_epsilon"]
        token_count, stop, head_count = len(tokens), start + len(tokens), self.config["n_head"]
        # x is the residual stream. The next norm adds `branch` and `offset` (a bias) to it.
        x, branch = self.token_embeddings[tokens], self.position_embeddings[start:stop].copy()
        h, offset = np.empty_like(x), np.zeros_like(x[0])
        qkv, hidden = (np.empty((token_count, k * x.shape[1]), np.float32) for k in (3, 4))
        scores = np.empty((head_count, token_count, stop), np.float32)
        by_head = qkv.reshape(token_count, 3, head_count, -1).transpose(1, 2, 0, 3)
        q, kv = by_head[0], by_head[1:]
        attention = h.reshape(token_count, head_count, -1).swapaxes(0, 1)
        for kv_cache, norm, qkv_proj, out_proj, mlp_norm, up_proj, down_proj in self.blocks:
            layers.add_layer_norm(branch, offset, x, *norm, eps, out=(h, x))
            matmul(h, qkv_proj[0], qkv)
            qkv += qkv_proj[1]
            kv_cache[:, :, start:stop] = kv
            matmul(q, kv_cache[0, :, :stop].mT, scores)
            layers.softmax(scores, causal=True, out=scores)
            matmul(scores, kv_cache[1, :, :stop], attention)
            matmul(h, out_proj[0], branch)
            layers.add_layer_norm(branch, out_proj[1], x, *mlp_norm, eps, out=(h, x))
            matmul(h, up_proj[0], hidden)
            layers.bias_gelu_tanh(hidden, up_proj[1], out=hidden)
            matmul(hidden, down_proj[0], branch)
            offset = down_proj[1]
        layers.layer_norm_of_sum(branch[-1], offset, x[-1], *self.final_norm, eps, out=h[-1])
        return matmul(self.token_embeddings, h[-1])


add_arguments = partial(add_decoder_arguments, default_model=MODEL)
generate_cases = partial(generate_decoder_cases, GPT2)
