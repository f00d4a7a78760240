"""The transformer operations between matrix products, with fastact and in plain NumPy.

The NumPy versions are optimized: they work in place, and sum squares with `np.vecdot`.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

import fastact as fa


class LayerFunctions(NamedTuple):
    """Each function is called with `out=`, and may overwrite its argument x."""

    add_rms_norm: Callable  # outputs (norm(sum), sum), where sum includes the residual
    add_layer_norm: Callable  # outputs (norm(sum), sum)
    layer_norm_of_sum: Callable  # outputs norm(sum) only
    bias_gelu: Callable
    bias_gelu_tanh: Callable
    swiglu: Callable
    rope: Callable
    softmax: Callable


@fa.fuse
def add_rms_norm(x, residual, weight, eps=1e-6):
    x = x + residual
    return weight * x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps), x


@fa.fuse
def add_layer_norm(x, offset, residual, weight, bias, eps=1e-5):
    x = x + offset + residual
    mean, variance = np.mean(x, axis=-1, keepdims=True), np.var(x, axis=-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + eps) * weight + bias, x


@fa.fuse
def layer_norm_of_sum(x, offset, residual, weight, bias, eps=1e-5):
    return add_layer_norm(x, offset, residual, weight, bias, eps)[0]


@fa.fuse
def bias_gelu(x, bias):
    return fa.gelu(x + bias)


@fa.fuse
def bias_gelu_tanh(x, bias):
    return fa.gelu_tanh(x + bias)


@fa.fuse
def rope(first, second, cos, sin):
    return first * cos - second * sin, second * cos + first * sin


def _numpy_rms_norm(x, weight, eps, out):
    sum_of_squares = np.vecdot(x, x, keepdims=True)
    np.multiply(x, (sum_of_squares / x.shape[-1] + eps) ** -0.5, out=out)
    out *= weight


def numpy_add_rms_norm(x, residual, weight, eps, out):
    _numpy_rms_norm(np.add(x, residual, out=out[1]), weight, eps, out[0])


def _numpy_layer_norm(x, weight, bias, eps, out):
    np.subtract(x, x.sum(-1, keepdims=True) / x.shape[-1], out=out)
    _numpy_rms_norm(out, weight, eps, out)
    out += bias


def numpy_add_layer_norm(x, offset, residual, weight, bias, eps, out):
    x += offset
    _numpy_layer_norm(np.add(x, residual, out=out[1]), weight, bias, eps, out[0])


def numpy_layer_norm_of_sum(x, offset, residual, weight, bias, eps, out):
    x += offset
    x += residual
    _numpy_layer_norm(x, weight, bias, eps, out)


def numpy_bias_gelu(x, bias, out):
    x += bias
    np.multiply(x, ndtr(x), out=out)


def numpy_bias_gelu_tanh(x, bias, out):
    x += bias
    gate = x * x
    gate *= 0.044715 * math.sqrt(2 / math.pi)
    gate += math.sqrt(2 / math.pi)
    gate *= x
    np.tanh(gate, out=gate)
    gate += 1
    gate *= 0.5
    np.multiply(x, gate, out=out)


def numpy_swiglu(gate, up, out):
    np.negative(gate, out=out)
    np.exp(out, out=out)
    out += 1
    np.divide(gate, out, out=out)
    out *= up


def numpy_rope(first, second, cos, sin, out):
    first_sin, second_sin = first * sin, second * sin
    np.subtract(first * cos, second_sin, out=out[0])
    np.add(second * cos, first_sin, out=out[1])


@cache
def _get_causal_mask(query_count, key_count):
    is_visible = np.tri(query_count, key_count, key_count - query_count, bool)
    return np.where(is_visible, 0, np.float32(-np.inf))


def numpy_softmax(x, mask=None, causal=False, *, out):
    if causal and x.shape[-2] > 1:
        mask = _get_causal_mask(*x.shape[-2:])
    if mask is not None:
        x += mask
    x -= x.max(-1, keepdims=True)
    np.exp(x, out=x)
    np.multiply(x, 1 / x.sum(-1, keepdims=True), out=out)


FUSED_LAYERS = LayerFunctions(
    add_rms_norm, add_layer_norm, layer_norm_of_sum, bias_gelu, bias_gelu_tanh, fa.swiglu, rope,
    fa.softmax,
)  # fmt: skip
NUMPY_LAYERS = LayerFunctions(
    numpy_add_rms_norm, numpy_add_layer_norm, numpy_layer_norm_of_sum, numpy_bias_gelu,
    numpy_bias_gelu_tanh, numpy_swiglu, numpy_rope, numpy_softmax,
)  # fmt: skip
