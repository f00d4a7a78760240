"""The autograd rule of every function: save the inputs, and call `f.backward`.

A call of `f.backward` is itself recorded, and differentiated through f's Jacobian-vector product.
Eager calls, the operator and `torch.func` all use `save_context` and `compute_gradients`.
"""

# PyTorch is only partly annotated.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Sequence
from copy import deepcopy
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from ..._dispatch.function import Function
from ..._dispatch.jvp import get_tangent_name
from ..._frontend.definition import DerivativeMode, Role
from ..libraries import SCALAR_TYPES
from .derivation import DIFFERENTIABLE_FROM_OUTPUT, IGNORE_RESULTS, JVP, derive_function, list_steps
from .flat_call import FlatCall, add_defaults, as_tuple, call_by_name
from .frames import skip_dynamo_frames
from .modes import is_any_autocast_enabled, is_transform_active
from .placeholders import validate_call

_REMEDY = "detach the tensors that require grad, or use torch.no_grad()"


def validate_recording(function: Function[...], out: Any = None) -> None:
    """Raise if autograd cannot record a call of `function` with this `out` argument."""
    if function.schema.mode not in (DerivativeMode.VALUE, DerivativeMode.BACKWARD):
        raise TypeError(
            f"{function.name}: autograd cannot record a derivative other than backward; {_REMEDY}"
        )
    if out is not None:
        raise TypeError(f"{function.name}: autograd cannot record out=; omit out, {_REMEDY}")


def save_context(
    ctx: Any, call: FlatCall, tensors: Sequence[Tensor], needs_grad: Sequence[bool], result: Any
) -> None:
    schema, outputs = call.function.schema, as_tuple(result)
    ctx.call, ctx.is_tuple, ctx.has_output = call, outputs is result, False
    if ctx.is_tuple:  # an unused output must get None: zeros times inf would be NaN
        ctx.set_materialize_grads(False)
        ctx.output_shapes = [output.shape for output in outputs]
    elif schema.definition.saves_output and schema.mode is DerivativeMode.VALUE:
        # A 16-bit y is too coarse, and the gradient of any other argument needs x.
        needed_names = [*compress(call.tensor_names, needs_grad)]
        ctx.has_output = needed_names == [schema.primary_input_name] and result.itemsize > 2
        if ctx.has_output:
            pairs = zip(tensors, needs_grad, strict=True)
            tensors = [result if is_needed else tensor for tensor, is_needed in pairs]
    ctx.save_for_backward(*tensors)


def compute_gradients(ctx: Any, needs_grad: Sequence[bool], grad_outputs: Sequence[Any]) -> Any:
    """Return a gradient or None for each tensor of the call."""
    call: FlatCall = ctx.call
    function, arguments = call.function, call.join(ctx.saved_tensors)
    names = tuple(compress(call.tensor_names, needs_grad))
    if ctx.is_tuple and all(dy is None for dy in grad_outputs):
        return [None] * len(call.tensor_names)
    if function.schema.mode is DerivativeMode.VALUE:
        gradients = _differentiate_value(ctx, arguments, names, grad_outputs)
    else:
        validate_recording(function)
        gradients = _differentiate_backward(ctx, arguments, names, grad_outputs)
    return [*map(gradients.get, call.tensor_names)]


def _differentiate_value(
    ctx: Any, arguments: dict[str, Any], names: tuple[str, ...], grad_outputs: Sequence[Any]
) -> dict[str, Any]:
    function = ctx.call.function
    if unused := ctx.is_tuple and [k for k, dy in enumerate(grad_outputs) if dy is None]:
        zero = next(dy for dy in grad_outputs if dy is not None).new_zeros(())
        pairs = zip(grad_outputs, ctx.output_shapes, strict=True)
        grad_outputs = [zero.expand(shape) if dy is None else dy for dy, shape in pairs]
        if function.origin is None:  # a fused function, not its Jacobian-vector product
            function = derive_function(function, (IGNORE_RESULTS, *unused))
    backward = function.backward
    if ctx.has_output:
        backward = function.backward_from_output
        arguments[backward.schema.primary_input_name] = arguments.pop(names[0])
        if is_grad_enabled():  # create_graph=True
            backward = derive_function(function, (DIFFERENTIABLE_FROM_OUTPUT,))
    elif "wrt" in backward.schema.roles:
        arguments["wrt"] = names
        for name in names:
            if function.schema.roles.get(name) is Role.CLASS_WEIGHT:
                raise ValueError(f"{function.name}: {name} has no gradient; pass {name}.detach()")
    dy_name = function.schema.grad_output_name
    arguments[dy_name] = tuple(grad_outputs) if ctx.is_tuple else grad_outputs[0]
    return dict(zip(names, as_tuple(call_by_name(backward, arguments)), strict=True))


def _list_gradient_names(backward: Function[...], arguments: dict[str, Any]) -> Sequence[str]:
    """Return the argument that each output of the recorded `backward` call is the gradient of."""
    schema, wrt = backward.schema, arguments.get("wrt")
    if wrt is not None:
        return [wrt] if isinstance(wrt, str) else wrt
    if len(schema.differentiable_names) == 1:
        return schema.differentiable_names
    call, tensors = FlatCall.split(backward, add_defaults(schema, arguments))
    return [str(output.gradient_of) for output in validate_call(call, tensors).traced_op.outputs]


def _differentiate_backward(
    ctx: Any, arguments: dict[str, Any], names: tuple[str, ...], grad_outputs: Sequence[Any]
) -> dict[str, Any]:
    """`_dispatch/jvp.py` has the formulas."""
    function, dy_name = ctx.call.function.origin[0], ctx.call.function.schema.grad_output_name
    root, steps = list_steps(function)
    if any(step[0] in (JVP, DIFFERENTIABLE_FROM_OUTPUT) for step in steps):
        raise TypeError(f"{root.name}: fastact has no third derivatives; use PyTorch's operators")
    gradient_names = _list_gradient_names(ctx.call.function, arguments)
    arguments.pop("wrt", None)
    dy, tangents = arguments.pop(dy_name), dict[str, Any]()
    for name, tangent in zip(gradient_names, grad_outputs, strict=True):
        if tangent is not None:
            tangents[name] = tangents[name] + tangent if name in tangents else tangent
    jvp = derive_function(function, (JVP, *tangents))
    arguments |= {get_tangent_name(function, name): tangent for name, tangent in tangents.items()}
    wrt, gradients = tuple(name for name in names if name in arguments), dict[str, Any]()
    if len(wrt) < len(names):
        dy_names = [f"{dy_name}[{k}]" for k in range(len(dy))] if type(dy) is tuple else [dy_name]
        products = as_tuple(call_by_name(jvp, arguments))
        for name, item, product in zip(dy_names, as_tuple(dy), products, strict=True):
            if (
                name in names
            ):  # autograd sums a gradient to its tensor's shape, but never expands it
                is_same = product.shape == item.shape
                gradients[name] = product if is_same else torch.broadcast_tensors(product, item)[0]
    if wrt:
        result = call_by_name(jvp.backward, arguments | {dy_name: dy, "wrt": wrt})
        gradients.update(zip(wrt, as_tuple(result), strict=True))
    return gradients


class ReverseModeFunction(torch.autograd.Function):
    """Its inputs are a `FlatCall` and that call's tensors."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        return None, *compute_gradients(ctx, ctx.needs_input_grad[1:], grad_outputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise TypeError("fastact has no forward-mode derivatives; use reverse mode")


class FastactFunction(ReverseModeFunction):
    """Records an eager call. PyTorch shows this class's name in an output's `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, call: FlatCall, *tensors: Tensor) -> Any:
        result = call.run(tensors)
        if not isinstance(output := as_tuple(result)[0], Tensor):
            raise TypeError(
                f"{call.function.name}: an argument requires grad, so the data must be a tensor, "
                f"got {type(output).__name__}; convert it with torch.as_tensor"
            )
        # PyTorch detects a write to a saved tensor, but not to another library's array: copy those.
        for name, value in call.constants.items():
            if type(value) not in SCALAR_TYPES and name != "wrt":
                call.constants[name] = deepcopy(value)
        save_context(ctx, call, tensors, ctx.needs_input_grad[1:], result)
        return result


class FastactUnaryFunction(ReverseModeFunction):
    """Records the most frequent call, `f(x)`, with as little Python as possible."""

    @staticmethod
    def forward(ctx: Any, function: Function[...], x: Tensor) -> Any:
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, ctx.function.backward(dy, ctx.saved_tensors[0])


_apply, _apply_unary = FastactFunction.apply, FastactUnaryFunction.apply
_PLAIN_TYPES = SCALAR_TYPES | {Tensor, torch.nn.Parameter}


def _record_plain_call(function: Function[...], args: tuple[Any, ...], kwargs: Any) -> Any:
    """A `Function.shortcut` for numbers and ordinary tensors. `forward` handles dispatch modes."""
    if not is_grad_enabled() or is_transform_active():
        return None
    if function.schema.follows_autocast and is_any_autocast_enabled():
        return None
    requires_grad = False
    for value in (*args, *kwargs.values()):
        if type(value) not in _PLAIN_TYPES:
            return None
        requires_grad |= getattr(value, "requires_grad", False)
    return record_call(function, args, kwargs) if requires_grad else None


def _record_unary_call(function: Function[...], args: tuple[Any, ...], kwargs: Any) -> Any:
    """The `Function.shortcut` of a function whose `backward(dy, x)` returns just dx."""
    if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor:
        return _record_plain_call(function, args, kwargs)
    if x.requires_grad and is_grad_enabled() and not is_transform_active():
        return _apply_unary(function, x)
    return None


def record_call(function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `function` as a node of the autograd graph, and let later calls skip the adapters."""
    validate_recording(function, kwargs.get("out"))
    call, tensors = FlatCall.name_arguments(function, args, kwargs)
    result, schema = _apply(call, *tensors), function.schema
    if function.shortcut is not _record_unary_call and not schema.has_array_default:
        is_unary = len(args) == 1 and not kwargs and not isinstance(result, tuple)
        definition = schema.definition
        is_special = definition.saves_output or definition.default_wrt or schema.follows_autocast
        function.shortcut = (
            _record_unary_call if is_unary and not is_special else _record_plain_call
        )
    return result


skip_dynamo_frames(ReverseModeFunction.backward, FastactUnaryFunction.backward)
