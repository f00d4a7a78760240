"""SmolLM2 (Llama) inference in NumPy with pretrained weights (270 MB), with and without fastact."""

import math
from functools import partial

import numpy as np

from .decoder import Decoder, add_decoder_arguments, generate_decoder_cases

MODEL = "HuggingFaceTB/SmolLM2-135M"


class Llama(Decoder):
    MAX_POSITIONS = 2048

    def __init__(self, checkpoint, layers):
        super().__init__(checkpoint, layers)
        config, weights = self.config, checkpoint.weights
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_dim = head_dim = config["hidden_size"] // self.heads
        frequencies = config["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        angles = np.outer(np.arange(self.MAX_POSITIONS), frequencies)
        self.cos, self.sin = np.float32([np.cos(angles), np.sin(angles)])
        self.token_embeddings = weights["model.embed_tokens.weight"]
        self.final_norm = weights["model.norm.weight"]
        self.blocks = [self._load_block(weights, k) for k in range(config["num_hidden_layers"])]

    def _load_block(self, weights, index):
        """Concatenate the projections that share an input, and fold in the attention scale."""

        def get_weight(module):
            return weights[f"model.layers.{index}.{module}.weight"]

        q, k, v, out_proj = (get_weight(f"self_attn.{n}_proj") for n in "qkvo")
        gate, up, down_proj = (get_weight(f"mlp.{n}_proj") for n in ("gate", "up", "down"))
        kv_cache = np.zeros((2, self.kv_heads, 1, self.MAX_POSITIONS, self.head_dim), np.float32)
        qkv_proj = np.concatenate([q / math.sqrt(self.head_dim), k, v])
        up_proj = np.concatenate([gate, up])
        norms = get_weight("input_layernorm"), get_weight("post_attention_layernorm")
        return kv_cache, *norms, qkv_proj.T, out_proj.T, up_proj.T, down_proj.T

    def compute_logits(self, tokens, start):
        layers, matmul, eps = self.layers, self.matmul, self.config["rms_norm_eps"]
        heads, kv_heads, head_dim = self.heads, self.kv_heads, self.head_dim
        token_count, stop = len(tokens), start + len(tokens)
        mlp_width = self.config["intermediate_size"]
        x = self.token_embeddings[tokens]  # the residual stream; the next norm adds `branch`
        h, branch = np.empty_like(x), np.zeros_like(x)
        widths = (heads + 2 * kv_heads) * head_dim, 2 * mlp_width, mlp_width
        qkv, gate_and_up, gated = (np.empty((token_count, width), np.float32) for width in widths)
        gate, up = gate_and_up[:, :mlp_width], gate_and_up[:, mlp_width:]
        scores = np.empty((kv_heads, heads // kv_heads, token_count, stop), np.float32)
        by_head = qkv.reshape(token_count, -1, head_dim).swapaxes(0, 1)
        halves = by_head[:-kv_heads, :, : head_dim // 2], by_head[:-kv_heads, :, head_dim // 2 :]
        cos, sin = self.cos[start:stop], self.sin[start:stop]
        q = by_head[:heads].reshape(kv_heads, -1, token_count, head_dim)
        kv = by_head[heads:].reshape(2, kv_heads, 1, token_count, head_dim)
        attention = h.reshape(token_count, kv_heads, -1, head_dim).transpose(1, 2, 0, 3)
        for kv_cache, norm, mlp_norm, qkv_proj, out_proj, up_proj, down_proj in self.blocks:
            layers.add_rms_norm(branch, x, norm, eps, out=(h, x))
            matmul(h, qkv_proj, qkv)
            layers.rope(*halves, cos, sin, out=halves)
            kv_cache[..., start:stop, :] = kv
            matmul(q, kv_cache[0, :, :, :stop].mT, scores)
            layers.softmax(scores, causal=True, out=scores)
            matmul(scores, kv_cache[1, :, :, :stop], attention)
            matmul(h, out_proj, branch)
            layers.add_rms_norm(branch, x, mlp_norm, eps, out=(h, x))
            matmul(h, up_proj, gate_and_up)
            layers.swiglu(gate, up, out=gated)
            matmul(gated, down_proj, branch)
        layers.add_rms_norm(branch[-1], x[-1], self.final_norm, eps, out=(h[-1], x[-1]))
        return matmul(self.token_embeddings, h[-1])


add_arguments = partial(add_decoder_arguments, default_model=MODEL)
generate_cases = partial(generate_decoder_cases, Llama)
