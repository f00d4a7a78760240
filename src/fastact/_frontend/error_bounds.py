"""The error bounds of the built-in functions, in ULP. docs/accuracy.md specifies them in full."""

# For float32 and float64.
ULP_BOUNDS = {
    "value": 4,
    "grad": 8,
    "grad.grad": 16,
    "backward": 8,
    "gated": 6,
    "gated_backward": 10,
}
ULP_BOUND_16_BIT = 0.6  # for every output in float16 and bfloat16

# Values of `OpDefinition.error_bounds`: the `ULP_BOUNDS` keys for the value and the derivatives.
ELEMENTWISE = "value", "grad"
GATED = "gated", "gated_backward"

# Tolerance exceptions: cases with a looser bound, numbered as in docs/accuracy.md.
NEAR_UNDERFLOW = 1, "results near underflow"  # applies to every function
DERIVATIVE_CROSSES_ZERO = 2, "where a derivative crosses zero"
INNER_ARGUMENT = 3, "the rounding of an inner argument"
ROWS = 4, "row functions and their gradients"
TERMS_CANCEL = 5, "where two terms cancel"
LOSSES = 7, "the losses and their gradients"
NORMS = 8, "the norms and their gradients"
