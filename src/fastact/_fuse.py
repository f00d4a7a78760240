"""`fastact.fuse`, which turns a NumPy function (the *body*) into a compiled `Function`.

A trace bakes in the globals and attributes that the body reads. `FusedFunction`, the object that
the user gets, therefore keeps one `_Version` for each such state, and forwards a call to the
version whose guards are satisfied. See tracer.py and state_guards.py in `_frontend`.
"""

from __future__ import annotations

import inspect
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from fastact_kernels.ir.graph import GraphTooLargeError, toposort
from fastact_kernels.locking import compiler_lock

from ._dispatch.function import Function, LazyDocstring
from ._frontend.definition import (
    ELEMENTWISE_MODES,
    DerivativeMode,
    OpDefinition,
    Role,
    StaticArguments,
    Trace,
    TracerBase,
)
from ._frontend.schema import OpSchema, is_option_value
from ._frontend.shape_spec import ShapeRequest, get_chunks
from ._frontend.type_inference import OperandType

if TYPE_CHECKING:
    from ._dispatch.dispatcher import Dispatcher
    from ._frontend.state_guards import Guard

MAX_VERSIONS = 8  # per function, for states that recur, such as training and evaluation
MAX_OPERANDS = 32  # arguments plus outputs
_OUT_PARAMETER = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)


def _infer_role(function_name: str, parameter: inspect.Parameter) -> Role:
    name, default = parameter.name, parameter.default
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"{function_name}: *{name} cannot be fused; name each argument")
    if name in ("out", "wrt"):
        raise TypeError(f"{function_name}: fuse reserves the argument name {name!r}; rename it")
    if default is parameter.empty:
        return Role.DATA
    if isinstance(default, bool | np.bool_ | str):
        return Role.OPTION
    if name in ("axis", "axes") and isinstance(default, int | tuple):  # needed for tracing
        return Role.OPTION
    if default is None:  # an option in a call that passes None, a bool, an int or a string
        return Role.WEIGHT
    if getattr(default, "shape", ()) == () and hasattr(default, "__float__"):
        return Role.WEIGHT
    raise TypeError(
        f"{function_name}: the default of {name} must be a number, a bool, a string or None, got "
        f"{type(default).__name__}; pass an array in each call"
    )


@dataclass(frozen=True, eq=False)
class _FusedDefinition(OpDefinition):
    """An op whose body runs on tracers, and whose roles come from defaults, not annotations."""

    guards: list[Guard] = field(default_factory=list)  # of all its traces
    guard_builders: list[Callable[[], list[Guard]]] = field(default_factory=list)  # one per trace
    on_new_guards: Callable[[], None] = lambda: None
    # Why a trace was aborted: it needs shapes, or (None) the values of its optional floats.
    requests: dict[StaticArguments, ShapeRequest | None] = field(default_factory=dict)

    has_numpy_semantics: bool = True
    always_accepts_wrt: bool = True
    uses_composite_chain: bool = False
    # A user's arithmetic may cancel, and its intermediate values may be subnormal.
    allows_approximation: bool = False
    flushes_subnormals: bool = False

    is_builtin = False

    @cached_property
    def signature(self) -> inspect.Signature:
        parameters = inspect.signature(self.body).parameters.values()
        unannotated = [p.replace(annotation=p.empty) for p in parameters]
        return inspect.Signature([*unannotated, _OUT_PARAMETER])

    @cached_property
    def roles(self) -> dict[str, Role]:
        parameters = inspect.signature(self.body).parameters.values()
        return {p.name: _infer_role(self.name, p) for p in parameters} | {"out": Role.OUT}

    def build_static_arguments(
        self, arguments: Mapping[str, Any], types: Mapping[str, OperandType], has_float_mask: bool
    ) -> StaticArguments:
        """Start from the most general trace, and specialize it until the body needs no more."""
        static = super().build_static_arguments(arguments, types, has_float_mask)
        optional = {name: arguments[name] for name in self.roles if name in self.optional_names}
        static = _add_options(
            static, arguments, [n for n in optional if is_option_value(optional[n])]
        )
        floats = [name for name, value in optional.items() if issubclass(type(value), float)]
        while static not in self._traces:
            if static not in self.requests:
                try:
                    self.trace(static)
                    break
                except ShapeRequest as error:
                    self.requests[static] = ShapeRequest(error.lengths, error.is_exact)
                except TypeError:
                    if static.absent_weights.issuperset(floats):
                        raise
                    self.requests[static] = None
            if (request := self.requests[static]) is not None:
                shapes = {
                    n: _get_shape(self.name, n, arguments[n]) for n, _ in static.operand_types
                }
                patterns = request.refine(self.name, dict(static.shape_patterns), shapes)
                static = static._replace(shape_patterns=tuple(patterns.items()))
            elif static.absent_weights.issuperset(floats):
                break  # `trace` raises the error again
            else:
                static = _add_options(static, arguments, floats)
        return static

    def _trace_body(self, static_arguments: StaticArguments) -> Trace:
        """Run the body twice: to build the graph, and to record which state it reads."""
        from ._frontend.state_guards import ExecutionRecorder, Guard, GuardCollector

        trace, inlined_guards = self._run_body(static_arguments)
        fingerprint = _compute_fingerprint(trace)

        def is_trace_unchanged() -> bool:
            try:
                return _compute_fingerprint(self._run_body(static_arguments)[0]) == fingerprint
            except ShapeRequest:
                return False

        with ExecutionRecorder() as recorder:  # imports and other one-time setup are done by now
            is_deterministic = is_trace_unchanged()
        if recorder.uses_builtin("type"):
            raise TypeError(f"{self.name}: type(x) cannot be fused; use isinstance")
        if not is_deterministic:
            raise TypeError(
                f"{self.name}: a value that changes on every run of the body, such as a random "
                "number or a counter, cannot be fused; pass that value as an argument"
            )

        def build_guards() -> list[Guard]:
            collector = GuardCollector(self.body, recorder, Function)
            if collector.is_opaque:
                return [Guard(is_trace_unchanged, True)]
            return [*inlined_guards, *collector.guards]

        # Rebuild the earlier traces' guards too. They were satisfied before the body ran, so any
        # change since then is the body's own side effect, and must not invalidate them.
        self.guard_builders.append(build_guards)
        self.guards[:] = [guard for build in self.guard_builders for guard in build()]
        self.on_new_guards()
        return trace

    def _run_body(self, static_arguments: StaticArguments) -> tuple[Trace, list[Guard]]:
        from ._frontend.tracer import TraceContext

        types = dict(static_arguments.operand_types)
        data_types = {name: types[name] for name in self.get_names_with_role(Role.DATA)}
        context = TraceContext(self.name, data_types, dict(static_arguments.shape_patterns))
        arguments = {name: value for name, _, value in static_arguments.options}
        arguments |= {name: context.create_argument(name, types[name]) for name in types}
        bound = inspect.BoundArguments(self.signature, arguments)
        trace = context.finish(self.body(*bound.args, **bound.kwargs))
        chunk_counts = [view.chunk_count or 1 for view in trace.shape_spec.views.values()]
        input_count = len(arguments) + sum(chunk_counts) - len(chunk_counts)
        _check_operand_count(
            self.name, input_count + sum(len(get_chunks(y)) for y in trace.results)
        )
        return trace, context.inlined_guards


def _add_options(
    static: StaticArguments, arguments: Mapping[str, Any], names: Iterable[str]
) -> StaticArguments:
    """Make these arguments, whose default is None, options instead of operands."""
    options = tuple((name, repr(arguments[name]), arguments[name]) for name in names)
    absent = static.absent_weights.union(name for name, *_ in options)
    return static._replace(
        options=static.options + options, absent_weights=absent, shape_patterns=(),
        operand_types=tuple(item for item in static.operand_types if item[0] not in absent),
    )  # fmt: skip


def _get_shape(function_name: str, name: str, value: Any) -> tuple[Any, ...]:
    """Return an argument's shape, with None for a length that is not known yet."""
    if value is inspect.Parameter.empty:  # a tool traces the function without data
        return None, None
    if isinstance(value, TracerBase) or hasattr(type(value), "data_vars"):
        raise TypeError(
            f"{function_name}: the body depends on shapes, so {name} cannot be a Dataset, or be "
            "traced by the body of another function; pass one array in a call of its own"
        )
    if hasattr(value, "ndim") and not hasattr(value, "shape"):  # a Numba type
        return (None,) * value.ndim  # type: ignore[no-any-return]
    return tuple(None if type(n) is float and math.isnan(n) else n for n in np.shape(value))


def _compute_fingerprint(trace: Trace) -> Hashable:
    """Return a value that is equal for structurally identical traces."""
    index = {node: k for k, node in enumerate(toposort(trace.results))}
    nodes = tuple((node.op, node.payload_key, *map(index.get, node.args)) for node in index)
    layout = tuple(trace.shape_spec.views.items()), trace.shape_spec.reduction_axes
    return nodes, tuple(map(index.get, trace.results)), trace.is_squeezed, trace.is_tuple, *layout


def _check_operand_count(function_name: str, count: int) -> None:
    if count > MAX_OPERANDS:
        raise GraphTooLargeError(
            f"{function_name}: fuse supports {MAX_OPERANDS} arguments and outputs in total, got "
            f"{count}; each part or element of an indexed array counts as one. Split it into "
            "several fused functions"
        )


def _get_mode_function(function: Any, mode: DerivativeMode) -> Any:
    """Return `function` itself for VALUE, or its attribute such as `function.grad`."""
    return mode.get_function(function)


class _Version(Function[...]):
    """A fused function, specialized to one state of the globals and attributes that it reads."""

    __slots__ = ("_owner", "_pruned_versions")

    _owner: FusedFunction
    _pruned_versions: dict[frozenset[int], _Version]  # the cache of `ignore_results`

    @classmethod
    def create(cls, definition: _FusedDefinition, owner: FusedFunction) -> _Version:
        version = cls(definition, owner.__module__)
        version._pruned_versions = {}
        for mode in (DerivativeMode.VALUE, *definition.modes):
            _get_mode_function(version, mode)._owner = owner
        return version

    @property
    def _definition(self) -> _FusedDefinition:
        return self.schema.definition  # type: ignore[return-value]

    def ignore_results(self, indices: frozenset[int]) -> _Version:
        """Return a version with the same traces, whose `backward` ignores these outputs."""
        if indices not in self._pruned_versions:
            definition = replace(self._definition, unused_results=indices)
            self._pruned_versions[indices] = self.create(definition, self._owner)
        return self._pruned_versions[indices]

    def __repr__(self) -> str:
        return f"<fused function {self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return _get_mode_function, (self._owner, self.schema.mode)


class FusedFunction(Function[...]):
    # The result of `fuse`, or one of its derivative modes such as `.grad`.
    __doc__: Any = LazyDocstring()  # `__doc__` is not inherited
    __slots__ = ("_body_to_pickle", "_mode", "_owner", "_template", "_token", "_versions")

    __wrapped__: Callable[..., Any]
    _body_to_pickle: Callable[..., Any]  # see `_create_picklable_copy`
    _owner: FusedFunction  # `f`, for both `f` and `f.grad`
    _template: _FusedDefinition  # never traced itself: each version has a copy
    _token: str  # identifies the function across pickling, so that a process compiles it once
    _versions: list[_Version]  # the most recently used first

    def __init__(
        self, template: _FusedDefinition, module: str, mode: DerivativeMode = DerivativeMode.VALUE,
        owner: FusedFunction | None = None,
    ) -> None:  # fmt: skip
        self._template, self._mode, self._owner = template, mode, owner or self
        self.__name__ = self.__qualname__ = self.name = OpSchema(template, mode).name
        self.__module__, self._call, self._versions = module, self._call_current_version, []
        for attribute, other_mode in template.get_child_modes(mode).items():
            setattr(self, attribute, FusedFunction(template, module, other_mode, self._owner))

    def _select_version(self) -> _Version:
        """Return the version for the current state, creating it if no guards are satisfied."""
        owner = self._owner
        versions = owner._versions
        for version in versions:
            if all(guard.is_satisfied() for guard in version._definition.guards):
                break
        else:
            definition = replace(
                self._template, _traces={}, guards=[], guard_builders=[], requests={},
                on_new_guards=owner._reset_fast_paths,
            )  # fmt: skip
            with compiler_lock():  # also stops `torch.compile` from tracing the constructor
                version = _Version.create(definition, owner)
        if not versions or version is not versions[0]:
            others = [other for other in versions if other is not version]
            owner._versions = [version, *others[: MAX_VERSIONS - 1]]
        return _get_mode_function(version, self._mode)  # type: ignore[no-any-return]

    def _reset_fast_paths(self) -> None:
        for mode in (DerivativeMode.VALUE, *self._template.modes):
            function = _get_mode_function(self, mode)
            function._call = function._call_current_version

    def _call_current_version(self, /, *args: Any, **kwargs: Any) -> Any:
        """The slow path. It replaces `_call` by generated code that checks the guards."""
        version = self._select_version()
        result = version(*args, **kwargs)
        if version._dispatcher is not None:
            from fastact_kernels.runtime.guarded_call import create_guarded_call

            definition = version._definition
            trace_count = len(definition.guard_builders)
            call, guards = version._dispatcher.entry.call, definition.guards
            on_change = self._call_current_version
            self._set_fast_path(create_guarded_call(guards, call, on_change) if guards else call)
            if len(definition.guard_builders) != trace_count:  # another thread has just traced
                self._owner._reset_fast_paths()
        return result

    @property
    def schema(self) -> OpSchema:  # type: ignore[override]
        return self._select_version().schema

    @property
    def dispatcher(self) -> Dispatcher:
        return self._select_version().dispatcher

    @property
    def _numba_type_(self) -> Any:
        return self._select_version()._numba_type_

    def __repr__(self) -> str:
        return f"<fused function {self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle as the body would be pickled: by name, or by value under cloudpickle."""
        if self._owner is not self:
            return _get_mode_function, (self._owner, self._mode)
        shadows_body = _resolve_name(self.__module__, self.__qualname__) is self
        return _unpickle, (self._body_to_pickle if shadows_body else self.__wrapped__, self._token)


_functions_by_token: WeakValueDictionary[str, FusedFunction] = WeakValueDictionary()
# Strong references, without which a worker process would recompile for every task.
_recently_unpickled: deque[FusedFunction] = deque(maxlen=32)


def _resolve_name(module: str, qualified_name: str) -> Any:
    """Return the object with this name in an imported module, or None."""
    value = sys.modules.get(module)
    for name in qualified_name.split("."):
        value = getattr(value, name, None)
    return value


def _unpickle(body: Any, token: str) -> FusedFunction:
    """Return the fused function that owns `body`, else an equivalent one, else a new one."""
    owner_name = getattr(body, "__qualname__", "").rpartition(".")[0]
    owner = _resolve_name(getattr(body, "__module__", ""), owner_name)
    if isinstance(owner, FusedFunction) and owner._body_to_pickle is body:
        return owner
    function = _functions_by_token.get(token)
    if function is None or not _is_equivalent(function.__wrapped__, body):
        function = _functions_by_token[token] = fuse(body)
        function._token = token
        if isinstance(body, FunctionType):  # a bound method would keep its instance alive
            _recently_unpickled.append(function)
    return function


def _is_equivalent(original: Any, copy: Any) -> bool:
    """Compare scalars by value, functions by code and referenced values, the rest by identity."""
    if original is copy:
        return True
    if type(original) is not type(copy):
        return False
    if isinstance(original, bool | int | float | str | np.generic):
        return repr(original) == repr(copy)
    if not isinstance(original, FunctionType) or original.__code__ != copy.__code__:
        return False
    pairs = zip(_list_referenced_values(original), _list_referenced_values(copy), strict=True)
    try:
        return all(a is original or _is_equivalent(a, b) for a, b in pairs)
    except (RecursionError, ValueError):
        return False


def _list_referenced_values(function: FunctionType) -> Iterator[Any]:
    """Yield the globals, closure variables and defaults of `function` and its nested functions."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from map(function.__globals__.get, code.co_names)
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()


def _create_picklable_copy(body: Any) -> Any:
    """Copy `body` under the qualified name `<name>._body_to_pickle`.

    pickle finds a function by its name, but `@fuse` binds the body's name to the fused function.
    """
    if not isinstance(body, FunctionType):
        return body
    copy = FunctionType(
        body.__code__, body.__globals__, body.__name__, body.__defaults__, body.__closure__
    )
    for attribute in ("__kwdefaults__", "__module__", "__doc__"):
        setattr(copy, attribute, getattr(body, attribute))
    copy.__dict__.update(body.__dict__)
    copy.__qualname__ = f"{body.__qualname__}._body_to_pickle"
    return copy


def fuse(body: Callable[..., Any], /) -> FusedFunction:
    """Compile a function that is written in plain NumPy into one kernel, with its derivative.

    An argument without a default is data. An int or float default makes it a parameter: a number
    or array that is read at run time and does not affect the output dtype. A bool or str default
    makes it a static option, which `if` can test. With a default of None, it is a parameter if it
    is given an array or a float, and otherwise an option. The body is traced at the first call, and
    again if a global, closure variable or attribute that it reads has changed.

    >>> @fa.fuse
    ... def telu(x):
    ...     return x * np.tanh(np.exp(x))
    >>> telu.value_and_grad(np.float32([0, 200]))
    (array([  0., 200.], dtype=float32), array([0.762, 1.   ], dtype=float32))
    """
    if isinstance(body, FusedFunction) and body._owner is body:
        return body
    if not callable(body) or isinstance(body, Function | np.ufunc):
        raise TypeError(f"fuse: expected a Python function, such as lambda x: f(x); got {body!r}")
    name = getattr(body, "__name__", type(body).__name__)
    roles = [_infer_role(name, p) for p in inspect.signature(body).parameters.values()]
    if Role.DATA not in roles:
        raise TypeError(f"{name}: the body has no data argument; add one without a default")
    _check_operand_count(name, len(roles) + 1)
    modes: tuple[DerivativeMode, ...] = (DerivativeMode.BACKWARD,)
    if roles.count(Role.DATA) == 1:
        modes = ELEMENTWISE_MODES
    definition = _FusedDefinition(name, body, modes, sums_gradients=True)
    function = FusedFunction(definition, getattr(body, "__module__", None) or __name__)
    function.__qualname__, function.__wrapped__ = getattr(body, "__qualname__", name), body
    function._body_to_pickle, function._token = _create_picklable_copy(body), os.urandom(16).hex()
    _functions_by_token[function._token] = function
    return function
