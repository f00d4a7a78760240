"""RMSNorm and LayerNorm."""

from typing import Any

from fastact_kernels.composites import normalization
from fastact_kernels.ir.graph import Node, fma

from .._frontend import error_bounds
from .._frontend.definition import Axis, Data, OptionalWeight, Out, Parameter
from .registry import define_op, require_nonnegative


def _reject_normalized_shape(function_name: str, args: tuple[Any, ...]) -> None:
    """PyTorch's second argument would broadcast as a weight, and silently scale the output."""
    if len(args) < 2:
        return
    x, weight, *_ = args
    is_sequence = isinstance(weight, tuple) or (type(weight) is list and len(weight) == 1)
    # As text, 6.0 differs from 6, and a symbolic length needs no guard.
    lengths = [*map(str, weight)] if is_sequence else []
    if lengths and lengths == [*map(str, getattr(x, "shape", ()))][-len(lengths) :]:
        raise TypeError(
            f"{function_name}: the second argument is weight, but {weight} is the shape of x's "
            "last axes; omit PyTorch's normalized_shape, or pass the weight as floats"
        )


_SHARED_FIELDS: dict[str, Any] = {
    "check_positional_args": _reject_normalized_shape,
    "constraints": (require_nonnegative("eps"),),
    "absorbs_infinite_gradients": False,  # nothing saturates
    "autocast_to_float32": ("cuda",),
    "tolerance_exceptions": (error_bounds.NORMS,),
}


def _apply_affine(y: Node, weight: Node | None, bias: Node | None) -> Node:
    if weight is None:
        return y if bias is None else y + bias
    return y * weight if bias is None else fma(y, weight, bias)


@define_op(
    "weight·x̂, x̂ = r·x, r = 1/√(mean x² + eps)",
    "r·(g − x̂·mean(g·x̂)), g = weight·dy",
    "(−∞, ∞)",
    default_wrt=("weight",),
    error_description="the value is within 8 ULP of the compute type.",
    paper="Zhang and Sennrich, 2019, https://arxiv.org/abs/1910.07467",
    **_SHARED_FIELDS,
)
def rms_norm(
    x: Data, weight: OptionalWeight = None, eps: Parameter = 1e-6, axis: Axis = -1,
    *, out: Out = None,
) -> Node:  # fmt: skip
    """Scales each row to a root mean square of 1.

    `weight` broadcasts to x by NumPy's rules, so for axis=1 of (N, C, H, W) it has shape (C, 1, 1).
    `backward` omits the gradient of a weight that is None. A row whose squares overflow is NaN.

    >>> fa.rms_norm(np.float32([3, -4]), np.float32([1, 2]))
    array([ 0.849, -2.263], dtype=float32)
    """
    return _apply_affine(normalization.rms_norm(x, eps), weight, None)


@define_op(
    "weight·x̂ + bias, x̂ = r·(x − mean x), r = 1/√(var x + eps)",
    "r·(g − mean g − x̂·mean(g·x̂)), g = weight·dy",
    "(−∞, ∞)",
    default_wrt=("weight", "bias"),
    error_description="the value is within 8 ULP of |weight|·(|x̂| + 1) + |bias|.",
    paper="Ba, Kiros and Hinton, 2016, https://arxiv.org/abs/1607.06450",
    **_SHARED_FIELDS,
)
def layer_norm(
    x: Data, weight: OptionalWeight = None, bias: OptionalWeight = None, eps: Parameter = 1e-5,
    axis: Axis = -1, *, out: Out = None,
) -> Node:  # fmt: skip
    """Shifts and scales each row to a mean of 0 and a variance of 1.

    `weight` and `bias` are as in `rms_norm`. With eps > 0, a constant row yields exactly the bias.

    >>> fa.layer_norm(np.float32([1, 2, 6]), bias=1.0)
    array([0.074, 0.537, 2.389], dtype=float32)
    """
    return _apply_affine(normalization.layer_norm(x, eps), weight, bias)
