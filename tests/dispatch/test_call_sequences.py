"""No result depends on the calls that came before it."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import fastact as fa

from ..support import as_tuple, assert_same_bits, random_normal

SHAPE = (3, 5)


def rms_norm(x, weight):
    return weight * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def scale_and_shift(x, weight):
    return np.tanh(x * weight) + weight


def create_out(placement, storage, expected):
    """Return an `out` argument. `storage` contains dy and x, each followed by an unused row."""
    if placement == "none":
        return None
    if placement == "separate" or expected.shape != SHAPE or expected.dtype != storage.dtype:
        return np.empty_like(expected)
    return {"dy": storage[0, :-1], "x": storage[1, :-1], "overlap": storage[1, 1:]}[placement]


@pytest.mark.parametrize("body", [rms_norm, scale_and_shift])
def test_results_do_not_depend_on_earlier_calls(body):
    references = {}  # each computed by the first call of a new fused function

    class CallSequence(RuleBasedStateMachine):
        function = fa.fuse(body)  # all sequences share it, so they form one long history

        @rule(
            wrt=st.sampled_from(["forward", None, "x", "weight", ("weight", "x")]),
            dtype=st.sampled_from([np.float32, np.float64]),
            weight_shape=st.sampled_from([SHAPE, SHAPE[1:], (3, 1)]),
            placement=st.sampled_from(["none", "separate", "dy", "x", "overlap"]),
        )
        def check_call(self, wrt, dtype, weight_shape, placement):
            storage, weight = (
                random_normal((2, 4, 5), dtype),
                random_normal(weight_shape, dtype, seed=1),
            )
            dy, x = storage[:, :-1]

            def run_call(function, **out):
                if wrt == "forward":
                    return function(x, weight, **out)
                return function.backward(dy, x, weight, **out | ({"wrt": wrt} if wrt else {}))

            if (key := (wrt, dtype, weight_shape)) not in references:
                references[key] = run_call(fa.fuse(body))
            expected = as_tuple(references[key])
            outs = [None] * len(expected)
            index = max(range(len(expected)), key=lambda k: expected[k].size)
            outs[index] = create_out(placement, storage, expected[index])
            actual = run_call(type(self).function, out=tuple(outs) if len(outs) > 1 else outs[0])
            for output, reference in zip(as_tuple(actual), expected, strict=True):
                assert_same_bits(output, reference)

    limits = settings(max_examples=15, stateful_step_count=30)
    run_state_machine_as_test(CallSequence, settings=limits)
    assert len(references) > 20


def test_first_in_place_call_after_an_out_of_place_call():
    backward = fa.fuse(rms_norm).backward
    (dy, x), weight = random_normal((2, *SHAPE)), random_normal(5, seed=1)
    expected = backward(dy, x, weight, out=(np.empty_like(x), None))
    for output, reference in zip(backward(dy, x, weight, out=(dy, None)), expected, strict=True):
        assert_same_bits(output, reference)
