"""Containers: objects that wrap an array and add labels, a mask or laziness to it.

Each container library has one adapter, which serves all functions. Its `apply` unwraps the operands
of that library, calls the function again, and wraps the outputs. So nested containers, such as
xarray over Dask over masked arrays, lose one layer in each recursive call.
"""

from typing import Any

from ..._dispatch.function import Function
from ..._frontend.definition import DerivativeMode
from ..libraries import CONTAINER_LIBRARIES, SCALAR_TYPES, get_library_name, load_adapter


def _is_unary_elementwise(function: Function[...], other_arguments: tuple[Any, ...]) -> bool:
    """Whether the call maps one array to one output of its shape, as known without tracing it."""
    definition = function.schema.definition
    # With NumPy semantics, only the trace shows whether the body has a reduction.
    is_elementwise = DerivativeMode.GRAD in definition.modes and not definition.has_numpy_semantics
    has_one_output = function.schema.mode in (DerivativeMode.VALUE, DerivativeMode.GRAD)
    return is_elementwise and has_one_output and SCALAR_TYPES.issuperset(map(type, other_arguments))


def dispatch_container_call(
    function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return the result if an operand or `out` is a container, or else None."""
    is_pandas = args and get_library_name(args[0]) == "pandas"
    if is_pandas and _is_unary_elementwise(function, (*args[1:], *kwargs.values())):
        result = load_adapter("pandas").map_elementwise(function, *args, **kwargs)
        if result is not None:
            return result
    call = load_adapter("containers.call").bind_call(function, args, kwargs)
    libraries = set(map(get_library_name, (*call.operands.values(), *call.outs)))
    for library in CONTAINER_LIBRARIES:
        if library in libraries:
            pairs = zip(call.outs, load_adapter(library).apply(call), strict=True)
            results = tuple(result if out is None else out for out, result in pairs)
            return results if call.traced_op.is_tuple else results[0]
    return None
