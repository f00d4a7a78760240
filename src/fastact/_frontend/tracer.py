"""The tracer of `fastact.fuse`: a symbolic array on which plain NumPy code builds an IR graph.

As in JAX, the fused function's body runs on `Tracer` objects, which intercept operators and NumPy's
`__array_ufunc__` and `__array_function__` protocols. array_ops.py has the operations on shapes.

Every supported operation means what it does on the real arguments, up to rounding. Any other
raises a TypeError that names a replacement. Each operation also runs on an *example value*, so
that NumPy itself determines the result's type and dtype (see type_inference.py).
"""

from __future__ import annotations

import inspect
import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastact_kernels.composites.rounding import ROUNDINGS
from fastact_kernels.ir.graph import Graph, GraphTooLargeError, Node, toposort
from fastact_kernels.ir.ops import REDUCTIONS, Op
from fastact_kernels.ir.program import DType, get_compute_dtype
from fastact_kernels.ir.reduction_invariants import has_reduction

from . import array_ops, numpy_ops
from .arrays import PYTHON_NUMBERS, is_float
from .chunking import Chunker
from .definition import Trace, TracerBase
from .numpy_ops import as_mask, as_number
from .schema import find_operand_names
from .shape_spec import LengthLabel, ShapePattern
from .traced_shapes import TracedShapes, list_operand_labels
from .type_inference import OperandType, get_dtype, infer_example, promote_data_types

MAX_OPERATIONS = 2000
# Ufuncs whose integer results can wrap around, which a floating-point kernel cannot reproduce.
_WRAPPING_UFUNCS = ("add", "subtract", "multiply", "negative", "absolute", "square", "power")


class TraceContext:
    """The graph under construction, and the state that the tracers of one trace share.

    A value is *squeezed* if it derives from a reduction with keepdims=False, so that it has no
    reduction axis. An argument that is combined with a squeezed value must be squeezed too.
    """

    def __init__(
        self, function_name: str, data_types: Mapping[str, OperandType],
        shape_patterns: Mapping[str, ShapePattern],
    ) -> None:  # fmt: skip
        self.function_name, self.graph = function_name, Graph()
        self.shapes = TracedShapes(function_name, shape_patterns)
        self.lengths: set[LengthLabel] = set()  # those that the body has read
        self.causal_inputs: list[Node] = []  # the nodes that a causal mask is applied to
        self.inlined_guards: list[Any] = []  # state guards of inlined fused functions
        self._data_names = set(data_types)
        self._compute_dtype = get_compute_dtype(promote_data_types(data_types.values()))
        self._squeezed_operands: set[str] = set()
        self._extremum_inputs: list[Node] = []
        self._depends_on_data: dict[Node, bool] = {}
        self._error: TypeError | None = None
        self._operation_count = 0

    def reject(self, operation: str, remedy: str) -> NoReturn:
        """Raise a TypeError. `finish` raises it again, in case the body catches it."""
        self._error = TypeError(f"{self.function_name}: {operation} cannot be fused; {remedy}")
        raise self._error

    def create_argument(self, name: str, operand_type: OperandType) -> Tracer:
        node = self.graph.input(name)
        node = as_mask(node) if operand_type.dtype.kind == "b" else node
        cls = ArrayTracer if operand_type.cls is np.ndarray else Tracer
        tracer = cls(self, node, operand_type.create_example(), argument_name=name)
        tracer._ndim = len(self.shapes.patterns.get(name, ()))
        return tracer

    def create_length(self, label: LengthLabel) -> Tracer:
        self.lengths.add(label)
        return Tracer(self, self.graph.input(label), 1)

    def to_node(self, value: Any) -> Node:
        """Return a tracer's node, or a constant node for a real scalar."""
        if isinstance(value, Tracer):
            if value._context is not self:
                self.reject("a value from another function's trace", "pass it as an argument")
            return value._node
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.shape:
            if value.dtype.kind == "b":
                value = bool(value)
            elif value.dtype.kind in "iuf" or is_float(value.dtype):
                value = float(value)
            else:
                self.reject(f"a constant of dtype {value.dtype}", "use real numbers")
        if isinstance(value, numbers.Real):
            constant = self.graph.constant(float(value))
            return constant > 0 if isinstance(value, bool) else constant
        if isinstance(value, array_ops.Stack):
            value.reject()
        if isinstance(value, list | tuple) or hasattr(value, "__array__"):
            remedy = "make it an argument of the function, or use np.zeros_like or np.full_like"
            self.reject("a captured array, or one that the body creates,", remedy)
        self.reject(f"a constant of type {type(value).__name__}", "use real numbers")

    def depends_on_data(self, root: Node) -> bool:
        """Whether `root` reads a data argument, rather than only parameters and constants."""
        cache = self._depends_on_data
        for node in toposort([root], stop_at=cache):
            if node not in cache:
                is_data = any(
                    label.name in self._data_names for label in list_operand_labels([node])
                )
                cache[node] = is_data or any(cache[arg] for arg in node.args)
        return cache[root]

    def infer_example(self, name: str, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Run `function` on the examples of `values`, and reject whatever NumPy rejects."""
        try:
            return infer_example(function, [*map(get_example, values)])
        except (TypeError, ValueError, ArithmeticError) as error:
            self.reject(f"{name} of these arguments", f"it fails outside fastact too: {error}")

    def apply(self, build_node: Callable[..., Node], *values: Any, example: Any) -> Tracer:
        """Call `build_node` on the nodes of `values`, and wrap its result in a tracer."""
        self._operation_count += 1
        # The graph deduplicates nodes, so an endless loop may add none. Count the calls too.
        if len(self.graph) > MAX_OPERATIONS or self._operation_count > 2 * MAX_OPERATIONS:
            raise GraphTooLargeError(
                f"{self.function_name}: the body has over {MAX_OPERATIONS} operations; "
                "split it into several fused functions"
            )
        nodes, is_squeezed = self.align_operands(values)
        try:
            result = ArrayTracer(self, build_node(*nodes), example, is_squeezed)
        except numpy_ops.UnsupportedOperationError as error:
            self.reject(*error.args)
        result._ndim = max(
            (value._ndim for value in values if isinstance(value, Tracer)), default=0
        )
        return result

    def align_operands(self, values: Sequence[Any]) -> tuple[list[Node], bool]:
        """Return nodes that broadcast as `values` do, and whether their result is squeezed."""
        nodes = [self.to_node(value) for value in values]
        if not (squeezed := [value for value in values if _is_squeezed(value)]):
            return nodes, False
        others = [value for value in values if isinstance(value, Tracer) and not value._is_squeezed]
        unsqueezed, axes = [tracer._node for tracer in others], self.shapes.reduction_axes
        is_mixed = has_reduction(unsqueezed)
        # Broadcasting restores leading axes, as in `x - x.mean(0)`.
        is_leading = axes == tuple(range(axes[0], axes[-1] + 1)) and all(
            tracer._ndim == ~axes[-1] for tracer in squeezed
        )
        has_axes = is_mixed or any(tracer._ndim >= -axes[0] for tracer in others)
        if self.shapes.patterns and is_leading and has_axes:
            return nodes, False
        if is_mixed:
            operation = "combining a keepdims=False reduction with a keepdims=True one"
            self.reject(operation, "pass keepdims=True to both")
        if not self.shapes.patterns:  # the planner adds the last axis, for any ndim
            self._squeezed_operands |= find_operand_names(unsqueezed)
            return nodes, True
        insert_axes = partial(self.shapes.insert_axes, new_axes=[~axis for axis in axes])
        try:
            pairs = zip(values, nodes, strict=True)
            return [node if _is_squeezed(v) else insert_axes(node) for v, node in pairs], True
        except numpy_ops.UnsupportedOperationError as error:
            self.reject(*error.args)

    def require_mutable(self, tracer: Tracer) -> None:
        if name := tracer._argument_name:
            self.reject(
                f"modifying the argument {name} in place",
                f"write `{name} = {name} + …`; to update the caller's array, return the new value "
                "and pass that array in out=",
            )
        if tracer._is_aliased:
            operation = "modifying an array that shares memory with a slice or another view"
            self.reject(
                operation, "write `a = a + …`, or `y[..., :n] = 2 * x[..., :n]` for a slice"
            )

    def apply_array_op(
        self, name: str, handler: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a function of array_ops.py."""
        try:
            inspect.signature(handler).bind(self, *args, **kwargs)
        except TypeError:
            operation = f"{name} with {len(args)} positional arguments and keywords {[*kwargs]}"
            self.reject(operation, "omit its dtype, order and out")
        return handler(self, *args, **kwargs)

    def apply_ufunc(self, name: str, function: Callable[..., Any], *values: Any) -> Tracer:
        """Trace the ufunc `name`. `function` is that ufunc or its Python operator."""
        examples = [*map(get_example, values)]
        are_python_numbers = all(type(example) in PYTHON_NUMBERS for example in examples)
        if are_python_numbers and function is operator.invert:
            self.reject("~ on a Python bool, which returns an integer,", "use np.logical_not")
        if are_python_numbers and name in _WRAPPING_UFUNCS and not isinstance(function, np.ufunc):
            # True + True is 2 in Python, but True in NumPy.
            values = tuple(self.apply(as_number, value, example=1) for value in values)
        result = self.apply(numpy_ops.UFUNCS[name], *values, example=None)
        result._example = self.infer_example(name, function, examples)
        dtype = get_dtype(result._example)
        has_integers = any(get_dtype(example).kind in "iu" for example in examples)
        may_wrap = has_integers and (dtype.kind == "u" or dtype.itemsize < 4)
        if dtype.kind in "iu" and (name == "reciprocal" or (may_wrap and name in _WRAPPING_UFUNCS)):
            remedy = f"convert first, with .astype(np.{self._compute_dtype})"
            self.reject(f"{name} in {dtype}, which truncates or wraps around,", remedy)
        return result

    def apply_function(self, name: str, function: Any, args: Any, kwargs: Any) -> Tracer:
        """Trace the entry `name` of `numpy_ops.FUNCTIONS`. `function` is NumPy's implementation."""
        try:
            build_node, *operands = numpy_ops.FUNCTIONS[name](*args, **kwargs)
        except TypeError:
            operation = f"np.{name} with {len(args)} positional arguments and keywords {[*kwargs]}"
            self.reject(operation, "pass only its array and scalar operands")

        def call_on_examples(*examples: Any) -> Any:
            keywords = zip(kwargs, examples[len(args) :], strict=True)
            return function(*examples[: len(args)], **dict(keywords))

        result = self.apply(build_node, *operands, example=None)
        result._example = self.infer_example(name, call_on_examples, [*args, *kwargs.values()])
        if name == "full_like" and get_dtype(result._example).kind in "iu":
            return self.apply(numpy_ops.truncate, result, example=result._example)
        return result

    def apply_reduction(
        self, name: str, /, a: Any, axis: Any = None, *args: Any, keepdims: bool = False,
        **kwargs: Any,
    ) -> Tracer:  # fmt: skip
        """Trace the reduction `np.<name>`. The remaining parameters are NumPy's."""
        self.select_reduction_axes(f"np.{name}", axis, [a])
        ddof_keywords = ("ddof", "correction") if name == "var" else ()
        ddof = [kwargs.pop(key) for key in ddof_keywords if key in kwargs]
        extra = [key for key in kwargs if key not in ("dtype", "out") or kwargs[key] is not None]
        if args or extra:
            description = f"{', '.join(extra)}=" if extra else "positional arguments after axis"
            self.reject(f"np.{name} with {description}", "pass only axis and keepdims")
        are_constants = all(isinstance(v, numbers.Real) and not isinstance(v, Tracer) for v in ddof)
        if len(ddof) > 1 or not are_constants:
            self.reject(f"np.var with ddof={ddof[-1]!r}", "pass one constant as ddof or correction")
        result = self.apply(numpy_ops.REDUCTIONS[name], a, *ddof, example=None)
        result._example = self.infer_example(
            name, lambda x: getattr(np, name)(np.reshape(x, (1, 1)), -1), [a]
        )
        if name.endswith(("max", "min")):
            self._extremum_inputs.append(self.to_node(a))
        return result if keepdims else result._squeeze()

    def select_reduction_axes(self, name: str, axis: Any, operands: Sequence[Any]) -> None:
        """Record the axes of a reduction of `operands`. All reductions must have the same."""
        items = axis if type(axis) in (tuple, list) else [axis]
        axes = None if axis is None else tuple(map(operator.index, items))
        if axes != (-1,):
            ndim = max(array_ops.get_ndim(self, operand) for operand in operands)
            label = f"{self.function_name}: {name}'s axis"
            selected = range(ndim) if axes is None else normalize_axis_tuple(axes, ndim, label)
            if not (axes := tuple(sorted(index - ndim for index in selected))):
                self.reject(f"{name} over no axes, with axis={axis!r} and ndim={ndim},", "omit it")
        if any(map(_is_squeezed, operands)):
            operation = f"{name} of a keepdims=False reduction, which would reduce a second axis,"
            self.reject(operation, f"apply {name} to the fused function's output")
        if (previous := self.shapes.reduction_axes) not in ((), axes):
            operation = f"{name} along axes {axes}, after a reduction along axes {previous},"
            self.reject(operation, "use one fused function for each set of axes")
        self.shapes.reduction_axes = axes

    def apply_cast(self, tracer: Tracer, dtype: Any, *args: Any, **kwargs: Any) -> Tracer:
        """Trace `astype`. Kernels have one compute dtype, so a narrowing cast only rounds."""
        source = _as_numpy(tracer._example)
        try:
            example = source.astype(dtype, *args, **kwargs)
        except (TypeError, ValueError) as error:
            self.reject(f"astype({dtype})", f"it fails outside fastact too: {error}")
        if example is source and isinstance(source, np.ndarray):  # copy=False returns an alias
            return tracer
        return self.apply(self._select_cast(tracer, example.dtype), tracer, example=example)

    def _select_cast(self, tracer: Tracer, dtype: DType) -> Callable[[Node], Node]:
        compute_dtype, node = self._compute_dtype, tracer._node
        if dtype.kind == "b":
            return as_mask
        if not is_float(dtype):
            self.reject(f"astype({dtype})", "to round, use np.rint or np.floor")
        if dtype.itemsize > compute_dtype.itemsize and not node.is_mask:
            operation = f"astype({dtype}) in a function that computes in {compute_dtype}"
            self.reject(operation, f"remove the cast, or pass {dtype} data")
        is_argument = node.op is Op.INPUT and tracer._argument_name
        is_exact = node.is_mask or (is_argument and get_dtype(tracer._example) == dtype)
        if is_exact or dtype.itemsize >= compute_dtype.itemsize:
            return as_number
        return ROUNDINGS[dtype.name]

    def finish(self, return_value: Any) -> Trace:
        """Build the `Trace` from the body's return value."""
        if self._error:  # the body caught it, and so took a path that real arrays would not
            raise self._error
        if self.shapes.request:
            raise self.shapes.request
        is_tuple = isinstance(return_value, tuple)
        values = return_value if is_tuple else (return_value,)
        if not values or any(value is None or isinstance(value, list | dict) for value in values):
            operation = f"returning {type(return_value).__name__}"
            self.reject(operation, "return an array or a tuple of arrays")
        outputs = tuple(as_number(self.to_node(value)) for value in values)
        is_squeezed = tuple(map(_is_squeezed, values))
        # An argument that these nodes read needs the reduction axis, so it cannot be squeezed.
        unsqueezed = [node for node in toposort(outputs) if node.op in REDUCTIONS]
        unsqueezed += [node for k, node in enumerate(outputs) if not is_squeezed[k]]
        squeezed_operands = frozenset(self._squeezed_operands & find_operand_names(outputs))
        trace = Trace(
            self.graph,
            outputs,
            is_squeezed,
            is_tuple=is_tuple,
            squeezed_operands=squeezed_operands,
            rank_conflicts=squeezed_operands & find_operand_names(unsqueezed),
            causal_inputs=tuple(self.causal_inputs),
            extremum_inputs=tuple(self._extremum_inputs),
        )
        if not self.shapes.patterns:
            return trace
        for value in values:
            self._check_result_ndim(value)
        try:
            chunker = Chunker(self.shapes, outputs)
        except numpy_ops.UnsupportedOperationError as error:
            self.reject(*error.args)
        return trace._replace(
            results=tuple(map(chunker.get_result, outputs)),
            causal_inputs=chunker.get_first_chunks(trace.causal_inputs),
            extremum_inputs=chunker.get_first_chunks(trace.extremum_inputs),
            shape_spec=chunker.build_shape_spec(),
        )

    def _check_result_ndim(self, value: Any) -> None:
        """An output gets the axes of the operands that it reads, less any that are squeezed."""
        labels = list_operand_labels(toposort([self.to_node(value)]))
        ndim = max(map(self.shapes.get_ndim, labels), default=0)
        if _is_squeezed(value):
            ndim -= sum(-axis <= ndim for axis in self.shapes.reduction_axes)
        if ndim != (expected := array_ops.get_ndim(self, value)):
            operation = f"a result with ndim={expected} whose operands broadcast to ndim={ndim}"
            self.reject(operation, "use keepdims=True, or reshape it outside the function")


def _is_squeezed(value: Any) -> bool:
    return isinstance(value, Tracer) and value._is_squeezed


def _as_numpy(example: Any) -> Any:
    return np.asarray(example)[()] if type(example) in PYTHON_NUMBERS else example


def get_example(value: Any) -> Any:
    return value._example if isinstance(value, Tracer) else value


def _create_operator(ufunc_name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Create the method for `op a` or `a op b`, where `function` is the Python operator."""
    return lambda self, *others: self._context.apply_ufunc(ufunc_name, function, self, *others)


def _create_binary_operators(ufunc_name: str, operator_name: str) -> tuple[Callable[..., Any], ...]:
    """Create the methods for `a op b`, `b op a` and `a op= b`."""
    function = getattr(operator, f"__{operator_name}__")
    update = getattr(operator, f"__i{operator_name}__")

    def apply_reflected(self: Tracer, other: Any) -> Tracer:
        return self._context.apply_ufunc(ufunc_name, function, other, self)

    def apply_in_place(self: Tracer, other: Any) -> Tracer:
        context = self._context
        result = context.apply_ufunc(ufunc_name, function, self, other)
        if not isinstance(self._example, np.ndarray):  # scalars are immutable
            return result
        context.require_mutable(self)
        if result._ndim > self._ndim:
            raise ValueError(
                f"{context.function_name}: an in-place {ufunc_name} cannot store a result with "
                f"ndim={result._ndim} in an array with ndim={self._ndim}"
            )
        # Enforce NumPy's casting rule for in-place operators.
        context.infer_example(ufunc_name, lambda a, b: update(a.copy(), b), [self, other])
        self._node, self._is_squeezed = result._node, result._is_squeezed
        return self

    return _create_operator(ufunc_name, function), apply_reflected, apply_in_place


def _create_rejection(operation: str, remedy: str) -> Callable[..., Any]:
    """Create a method that needs a real value. Only lengths have one, in a specialized trace."""

    def reject(self: Tracer, *args: Any, **kwargs: Any) -> NoReturn:
        self._context.shapes.specialize_lengths(self._node)
        self._context.reject(operation, remedy)

    return reject


class Tracer(TracerBase):
    """A traced scalar or array. Its attributes are private, because public names are ndarray's."""

    __slots__ = (
        "_argument_name", "_context", "_example", "_is_aliased", "_is_squeezed", "_ndim", "_node",
    )  # fmt: skip

    def __init__(
        self, context: TraceContext, node: Node, example: Any, is_squeezed: bool = False,
        argument_name: str | None = None,
    ) -> None:  # fmt: skip
        self._context, self._node, self._example = context, node, example
        self._is_squeezed, self._argument_name = is_squeezed, argument_name
        self._ndim = 0  # valid once the trace knows its operands' ndims
        self._is_aliased = False  # in NumPy it would share memory with another value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The real value's class, so that `isinstance` returns what it would outside a trace."""
        return type(self._example)

    def _is_data(self) -> bool:
        return self._context.depends_on_data(self._node)

    def _squeeze(self) -> Tracer:
        result = self.__copy__()
        result._is_squeezed = True
        result._ndim = max(self._ndim - len(self._context.shapes.reduction_axes), 0)
        return result

    def __copy__(self, *_: Any) -> Tracer:
        result = type(self)(self._context, self._node, self._example, self._is_squeezed)
        result._ndim = self._ndim
        return result

    __deepcopy__ = __copy__
    __add__, __radd__, __iadd__ = _create_binary_operators("add", "add")
    __sub__, __rsub__, __isub__ = _create_binary_operators("subtract", "sub")
    __mul__, __rmul__, __imul__ = _create_binary_operators("multiply", "mul")
    __truediv__, __rtruediv__, __itruediv__ = _create_binary_operators("divide", "truediv")
    __pow__, __rpow__, __ipow__ = _create_binary_operators("power", "pow")
    __and__, __rand__, __iand__ = _create_binary_operators("bitwise_and", "and")
    __or__, __ror__, __ior__ = _create_binary_operators("bitwise_or", "or")
    __xor__, __rxor__, __ixor__ = _create_binary_operators("bitwise_xor", "xor")
    __lt__ = _create_operator("less", operator.lt)
    __le__ = _create_operator("less_equal", operator.le)
    __gt__ = _create_operator("greater", operator.gt)
    __ge__ = _create_operator("greater_equal", operator.ge)
    __eq__ = _create_operator("equal", operator.eq)
    __ne__ = _create_operator("not_equal", operator.ne)
    __neg__ = _create_operator("negative", operator.neg)
    __pos__ = _create_operator("positive", operator.pos)
    __abs__ = _create_operator("absolute", operator.abs)
    __invert__ = _create_operator("invert", operator.invert)

    __bool__ = _create_rejection(
        "`if`, `and`, `or`, `not`, `min` or `max` on an array or a parameter",
        "use np.where(x > 0, a, b), &, |, ~, np.minimum or np.maximum. To branch on an argument, "
        "give it a bool, str or None default, and pass a Python value",
    )
    __float__ = _create_rejection(
        "converting an array to a Python number, as the math module does,",
        "use NumPy's function, such as np.exp(x) for math.exp(x)",
    )
    __int__ = __complex__ = __floor__ = __ceil__ = __trunc__ = __float__
    __index__ = _create_rejection(
        "using an array or a parameter as an integer, as range(n) does,",
        "give that argument a default of None, which makes it an option that accepts any int",
    )
    __array__ = _create_rejection(
        "np.asarray, or a function that calls it,",
        "pass the argument directly to NumPy's elementwise functions",
    )
    __matmul__ = __rmatmul__ = _create_rejection("a matrix product", numpy_ops.get_remedy("matmul"))
    __rfloordiv__ = _create_rejection("//", "use np.floor(a / b)")
    __mod__ = __rmod__ = __divmod__ = _create_rejection("%", "use a - b * np.floor(a / b)")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _create_rejection(
        "a bit shift", "multiply by a power of 2"
    )

    def __floordiv__(self, other: Any) -> Any:
        return array_ops.floor_divide(self._context, self, other)

    def __round__(self, *ndigits: Any) -> Tracer:
        return self._context.apply_function("round", numpy_ops.round_example, (self, *ndigits), {})

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Tracer:
        name, context = ufunc.__name__, self._context
        if method != "__call__":
            remedy = "use np.sum, np.mean, np.var, np.max or np.min"
            context.reject(f"{name}.{method}", remedy)
        libraries = np, sys.modules.get("scipy.special")
        is_library_ufunc = any(ufunc is getattr(library, name, None) for library in libraries)
        if not is_library_ufunc or name not in numpy_ops.UFUNCS:
            context.reject(name, numpy_ops.get_remedy(name))
        for value in inputs:  # for `captured += x`, report the captured array rather than out=
            context.to_node(value)
        if kwargs:
            remedy = "assign its result, and select with np.where"
            context.reject(f"{name} with {', '.join(kwargs)}=", remedy)
        return context.apply_ufunc(name, ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name, context = function.__name__, self._context
        if function in array_ops.FUNCTIONS:
            handler = array_ops.FUNCTIONS[function]
            return context.apply_array_op(f"np.{name}", handler, *args, **kwargs)
        if function is getattr(np, name, None):
            if name in numpy_ops.REDUCTIONS:
                return context.apply_reduction(name, *args, **kwargs)
            if name in numpy_ops.FUNCTIONS:
                return context.apply_function(name, function, args, kwargs)
        context.reject(f"np.{name}", numpy_ops.get_remedy(name))

    def __getattr__(self, name: str) -> Any:
        # Python numbers get these methods too, so that one body works for arrays and numbers.
        if name == "astype":
            return partial(self._context.apply_cast, self)
        if name in numpy_ops.REDUCTIONS:
            return partial(self._context.apply_reduction, name, self)
        if name in ("clip", "copy", "round"):

            def call_method(example: Any, *args: Any, **kwargs: Any) -> Any:
                return getattr(_as_numpy(example), name)(*args, **kwargs)

            apply_function = partial(self._context.apply_function, name, call_method)
            return lambda *args, **kwargs: apply_function((self, *args), kwargs)
        is_real_attribute = not name.startswith("_") and hasattr(self.__class__, name)
        if name == "dtype" and (is_real_attribute or self._is_data()):
            return get_dtype(self._example)
        if is_real_attribute and name in array_ops.PROPERTIES:
            return array_ops.PROPERTIES[name](self._context, self)
        if is_real_attribute and name in array_ops.METHODS:
            return partial(self._context.apply_array_op, f".{name}", array_ops.METHODS[name], self)
        if is_real_attribute:
            self._context.reject(f"an array's .{name}", numpy_ops.get_remedy(name))
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    def __hash__(self) -> int:
        self._context.shapes.specialize_lengths(self._node)
        raise TypeError(f"{self._context.function_name}: an array or a parameter is unhashable")

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        self._context.shapes.specialize_lengths(self._node)
        return f"<traced value in {self._context.function_name}>"


class ArrayTracer(Tracer):
    """Adds the sequence methods, which `hasattr` and `np.iterable` must not find on a scalar."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return array_ops.get_item(self._context, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        array_ops.set_item(self._context, self, index, value)

    def __len__(self) -> int:
        if not array_ops.get_ndim(self._context, self):
            raise TypeError(f"{self._context.function_name}: a 0-d array has no len()")
        return operator.index(array_ops.get_length(self._context, self, 0))

    def __iter__(self) -> Iterator[Any]:
        return array_ops.iterate(self._context, self)
