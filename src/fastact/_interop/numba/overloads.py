"""Type-check a call in `@njit` code against the function's schema, and build its Numba overload."""

from typing import Any

import numpy as np
from numba.core import types
from numba.core.errors import TypingError
from numba.core.types.containers import BaseTuple, Tuple
from numba.core.types.misc import UnicodeType
from numba.extending import intrinsic

from ..._dispatch.function import Function
from ..._frontend.definition import Role
from ..._frontend.schema import OpSchema, TracedOp
from ..._frontend.type_inference import OperandType
from .call_site import CallSite, get_dtype, get_element_type, get_ndim
from .emitters import ArgumentTypes, ArrayCallEmitter, ScalarCallEmitter

_REAL = (types.Float, types.Integer, types.Boolean)
# Role → (the accepted element types, whether an array is accepted, the text for errors)
_ACCEPTED: dict[Role, tuple[Any, bool, str]] = {
    Role.DATA: (_REAL, True, "a real number or an array of them"),
    Role.MASK: ((types.Float, types.Boolean), True, "boolean (True keeps) or float (added)"),
    Role.PARAMETER: (_REAL, False, "a real number"),
    Role.AXIS: (types.Integer, False, "an integer in @njit code"),
    Role.CHUNK_COUNT: (types.Integer, False, "an integer"),
    Role.CAUSAL: (types.Boolean, False, "True or False"),
}


def _validate_type(function_name: str, name: str, role: Role, numba_type: Any) -> None:
    if role is Role.OUT or role is Role.LABEL:
        raise TypingError(
            f"{function_name}: {name} is not supported in @njit code; make this call from Python"
        )
    element_types, accepts_arrays, expected = _ACCEPTED.get(role, _ACCEPTED[Role.DATA])
    has_element_type = isinstance(get_element_type(numba_type), element_types)
    if not has_element_type or (get_ndim(numba_type) and not accepts_arrays):
        raise TypingError(f"{function_name}: {name} must be {expected}, got {numba_type}")


def _get_literal_value(function_name: str, name: str, numba_type: Any) -> Any:
    if numba_type == types.none or isinstance(numba_type, types.Literal):
        return getattr(numba_type, "literal_value", None)
    if isinstance(numba_type, BaseTuple):
        return tuple(_get_literal_value(function_name, name, item) for item in numba_type)
    if isinstance(numba_type, UnicodeType | types.Boolean | types.Integer):
        expected = "a literal, because it selects the code to compile"
    else:
        expected = "a string or a boolean"
    raise TypingError(f"{function_name}: {name} must be {expected}, got {numba_type}")


def _trace_call(
    schema: OpSchema, bound: dict[str, Any], argument_types: ArgumentTypes
) -> tuple[list[TracedOp], str | None]:
    """Trace the function, and remove the options, which are literals, from `argument_types`.

    Return one trace and None; or, if the caller passes `causal`, the traces for False and True and
    the name of that flag, which selects between them at run time.
    """
    optional = schema.definition.optional_names if schema.definition.has_numpy_semantics else ()
    options = schema.get_names_with_role(Role.OPTION) + [
        name for name in optional if not isinstance(bound[name], types.Float | types.Array)
    ]
    arguments = bound | {
        name: _get_literal_value(schema.name, name, argument_types.pop(name))
        for name in options
        if name in argument_types
    }
    operand_types = {}
    for name, numba_type in argument_types.items():
        if isinstance(get_element_type(numba_type), _REAL):
            dtype = get_dtype(numba_type)
            cls = np.ndarray if get_ndim(numba_type) else dtype.type
            operand_types[name] = OperandType(cls, dtype)
    has_mask = bool(argument_types.keys() & schema.get_names_with_role(Role.MASK))
    flag = next(iter(argument_types.keys() & schema.get_names_with_role(Role.CAUSAL)), None)
    cases = [arguments | {flag: value} for value in (False, True)] if flag else [arguments]
    return [schema.trace(case, operand_types, has_mask) for case in cases], flag


def build_overload(function: Function[...], args: tuple[Any, ...], kwargs: ArgumentTypes) -> Any:
    """Return the Python function that Numba compiles for a call with these argument types."""
    schema = function.schema
    try:
        bound = schema.bind(args, kwargs)  # Numba types, and Python values for omitted arguments
        bound |= {n: None for n in schema.definition.optional_names if bound[n] == types.none}
        argument_types = {n: value for n, value in bound.items() if isinstance(value, types.Type)}
        traced_ops, flag = _trace_call(schema, bound, argument_types)
    except (TypeError, ValueError) as error:
        raise TypingError(str(error)) from None
    op = traced_ops[0]
    if op.trace.is_total:
        raise TypingError(f'{op.name}: reduction must be "none" in @njit code; reduce the result')
    # Numba needs an explicit signature, so the overload is generated as source. It packs an
    # expression for each argument into a tuple, and passes that to an intrinsic.
    parameters = [*list(bound)[: len(args)], *kwargs]
    expressions = {schema.aliases.get(name, name): name for name in parameters}
    if op.has_tuple_grad_output:
        dy, count = argument_types.pop(schema.grad_output_name), len(op.grad_output_names)
        if not isinstance(dy, BaseTuple) or len(dy) != count:
            raise TypingError(
                f"{function.name}: {schema.grad_output_name} must be a tuple of {count} items, "
                f"one for each output; got {dy}"
            )
        argument_types |= zip(op.grad_output_names, dy, strict=True)
        expressions |= {name: name for name in op.grad_output_names}  # "dy[0]", "dy[1]", ...
    for name, numba_type in argument_types.items():
        _validate_type(function.name, name, schema.roles.get(name, Role.DATA), numba_type)
        if isinstance(numba_type, types.Array) and numba_type.ndim == 0:
            argument_types[name] = numba_type.dtype
            expressions[name] += ".item()"
    emitter: ArrayCallEmitter | ScalarCallEmitter
    if op.has_reduction_axes or any(map(get_ndim, argument_types.values())):
        emitter = ArrayCallEmitter(function, traced_ops, argument_types, flag)
    else:
        emitter = ScalarCallEmitter(function, op, argument_types)
    return_type = Tuple(emitter.output_types) if op.is_tuple else emitter.output_types[0]

    def define_intrinsic(typing_context: Any, packed_type: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = {
                name: (signature.args[0][k], builder.extract_value(values[0], k))
                for k, name in enumerate(argument_types)
            }
            outputs = emitter.emit(CallSite(context, builder, arguments, bound))
            return context.make_tuple(builder, return_type, outputs) if op.is_tuple else outputs[0]

        return return_type(packed_type), emit

    callee = "_".join(["run", *parameters])  # longer than any parameter, so none shadows it
    packed = ", ".join(expressions[name] for name in argument_types)
    source = f"lambda {', '.join(parameters)}: {callee}(({packed},))"
    overload = eval(source, {"__name__": __name__, callee: intrinsic(define_intrinsic)})
    overload.__qualname__ = f"{function.name}.{emitter.dtype}"
    return overload
