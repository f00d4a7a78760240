"""MiniLM (BERT) sentence embeddings in NumPy with pretrained weights (90 MB)."""

import math
from functools import cache, partial

import numpy as np

from ..case import assert_close
from .comparison import TimedMatmul, generate_model_cases
from .layers import FUSED_LAYERS, NUMPY_LAYERS
from .pretrained import PROMPT, load_checkpoint

ROUND_COUNT = 15
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (PROMPT, "At sunset a man went up the tower by the sea.", "Interest rates fell again.")
QKV_MODULES = ("query", "key", "value")
BLOCK_MODULES = ("attention.output.dense", "attention.output.LayerNorm", "intermediate.dense")
BLOCK_MODULES += ("output.dense", "output.LayerNorm")


class Bert:
    def __init__(self, checkpoint, layers):
        self.config, self.layers, self.matmul = checkpoint.config, layers, TimedMatmul()
        weights, self.heads = checkpoint.weights, self.config["num_attention_heads"]

        def get_weight_and_bias(name):
            return weights[f"{name}.weight"].T, weights[f"{name}.bias"]

        self.token_embeddings, self.position_embeddings, (self.type_embedding, _) = (
            weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        self.embedding_norm, self.blocks = get_weight_and_bias("embeddings.LayerNorm"), []
        scale = 1 / math.sqrt(self.config["hidden_size"] // self.heads)
        for block in (f"encoder.layer.{k}" for k in range(self.config["num_hidden_layers"])):
            qkv = (get_weight_and_bias(f"{block}.attention.self.{name}") for name in QKV_MODULES)
            qkv_proj = [np.concatenate([q * scale, k, v], -1) for q, k, v in zip(*qkv, strict=True)]
            modules = (get_weight_and_bias(f"{block}.{name}") for name in BLOCK_MODULES)
            self.blocks.append((qkv_proj, *modules))

    def embed_tokens(self, tokens):
        """Return a unit vector for each row of `tokens`. Token 0 is padding."""
        layers, matmul, eps = self.layers, self.matmul, self.config["layer_norm_eps"]
        (batch, length), is_token = tokens.shape, tokens > 0
        mask = None if is_token.all() else np.where(is_token, 0, np.float32(-np.inf))[:, None, None]
        x = self.token_embeddings[tokens]
        offsets = self.type_embedding, self.position_embeddings[:length]
        layers.layer_norm_of_sum(x, *offsets, *self.embedding_norm, eps, out=x)
        x = x.reshape(batch * length, -1)
        h, branch = np.empty_like(x), np.empty_like(x)
        widths = 3 * x.shape[1], self.config["intermediate_size"]
        qkv, hidden = (np.empty((len(x), width), np.float32) for width in widths)
        scores = np.empty((batch, self.heads, length, length), np.float32)
        q, k, v = qkv.reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        k, attention = k.mT, h.reshape(batch, length, self.heads, -1).swapaxes(1, 2)
        for qkv_proj, out_proj, norm, up_proj, down_proj, mlp_norm in self.blocks:
            matmul(x, qkv_proj[0], qkv)
            qkv += qkv_proj[1]
            matmul(q, k, scores)
            layers.softmax(scores, mask=mask, out=scores)
            matmul(scores, v, attention)
            matmul(h, out_proj[0], branch)
            layers.layer_norm_of_sum(branch, out_proj[1], x, *norm, eps, out=x)
            matmul(x, up_proj[0], hidden)
            layers.bias_gelu(hidden, up_proj[1], out=hidden)
            matmul(hidden, down_proj[0], branch)
            layers.layer_norm_of_sum(branch, down_proj[1], x, *mlp_norm, eps, out=x)
        sums = matmul(is_token[:, None].astype(np.float32), x.reshape(batch, length, -1))[:, 0]
        return sums / np.linalg.norm(sums, axis=-1, keepdims=True)


def tokenize_texts(tokenizer, texts):
    tokens = np.array([tokenizer.encode(text).ids for text in texts])  # padded to a fixed length
    return tokens[:, tokens.any(0)]


@cache
def load_models():
    checkpoint = load_checkpoint(MODEL)
    models = [Bert(checkpoint, layers) for layers in (FUSED_LAYERS, NUMPY_LAYERS)]
    first, *others = models[0].embed_tokens(tokenize_texts(checkpoint.tokenizer, SENTENCES))
    for sentence, embedding in zip(SENTENCES[1:], others, strict=True):
        print(f"Similarity to the prompt {first @ embedding:5.2f}: {sentence}")
    return models, checkpoint.tokenizer


def prepare_models(texts):
    models, tokenizer = load_models()
    return models, partial(Bert.embed_tokens, tokens=tokenize_texts(tokenizer, texts))


def generate_cases(options):
    passages = [" ".join([SENTENCES[k % 3]] * (1 + k // 5)) for k in range(32)]
    verify = partial(assert_close, rtol=1e-7, atol=1e-5)
    for texts in (SENTENCES[:1], passages):
        prepare = partial(prepare_models, texts)
        yield from generate_model_cases(f"batch {len(texts)}", prepare, verify)
