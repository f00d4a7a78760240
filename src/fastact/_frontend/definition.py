"""`OpDefinition`: a function's arguments, its body over graph nodes, and its metadata.

Validation, containers, `@njit` and autograd read the definition, and never test a function's name.
An *operand* is an argument that kernels read: an array or a scalar. A *row* is the elements along
the reduction axes.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

from fastact_kernels.ir.graph import Graph, Node, toposort
from fastact_kernels.ir.ops import Op
from fastact_kernels.ir.reduction_invariants import has_reduction
from fastact_kernels.runtime.plan import Comparison, SplitMode

from .arrays import is_float
from .shape_spec import ShapePattern, ShapeSpec
from .type_inference import OperandType

ArrayLike = Any  # arrays, containers of them, lists and numbers


class Role(Enum):
    """What an argument means."""

    # Operands. Only DATA takes part in dtype promotion.
    DATA = auto()  # an array that broadcasts with the other data
    PARAMETER = auto()  # a number
    WEIGHT = auto()  # a number, or an array that broadcasts with the data
    ROW_PARAMETER = auto()  # a number, or an array with one value per row
    MASK = auto()  # None, or broadcasts to the data: True keeps an element, and a float is added
    CLASS_WEIGHT = auto()  # None, or a 1-d array that lies along the reduction axis
    LABEL = auto()  # one class index per row, or `Probabilities`
    # Other arguments.
    OPTION = auto()  # a static argument: the body is traced once per value
    CAUSAL = auto()  # an option that masks the end of each row
    AXIS = auto()
    CHUNK_COUNT = auto()  # how many chunks the axis is split into
    OUT = auto()

    @property
    def is_operand(self) -> bool:
        return self.value <= Role.LABEL.value

    @property
    def is_parameter(self) -> bool:
        return self in (Role.PARAMETER, Role.WEIGHT, Role.ROW_PARAMETER)


OPTION_ROLES = (Role.OPTION, Role.CAUSAL)

# Annotations for the bodies of built-in functions, which receive a node for each operand.
# A string after the role replaces the role's default description in docstrings.
Data = Annotated[Any, Role.DATA]
Parameter = Annotated[Any, Role.PARAMETER]
Weight = Annotated[Any, Role.WEIGHT]
OptionalWeight = Annotated[Any, Role.WEIGHT, "None, a number, or an array that broadcasts to x"]
RowParameter = Annotated[Any, Role.ROW_PARAMETER]
Mask = Annotated[Any, Role.MASK]
Label = Annotated[Any, Role.LABEL]
ClassWeight = Annotated[Any, Role.CLASS_WEIGHT]
Flag = Annotated[bool, Role.OPTION, "True or False"]
Causal = Annotated[bool, Role.CAUSAL]
Axis = Annotated[int, Role.AXIS]
Axes = Annotated[
    int | tuple[int, ...] | None, Role.AXIS, "an axis, a tuple, or None for all; also called dim"
]
ChunkCount = Annotated[int, Role.CHUNK_COUNT]
Out = Annotated[Any, Role.OUT]


class TracerBase:
    """The base class of `tracer.Tracer`, so that testing for a tracer does not import it."""

    __slots__ = ()

    def _is_data(self) -> bool:
        """Return whether the value depends on more than parameters and constants."""
        raise NotImplementedError


class DerivativeMode(Enum):
    """Which of a function's value and derivatives a call computes: `f`, `f.grad` and so on."""

    VALUE = "", ""
    GRAD = "grad", "f′(x), computed from x, so it is right in saturation"
    SECOND_DERIVATIVE = "grad.grad", "f″(x), which is 0 at a breakpoint"
    VALUE_AND_GRAD = "value_and_grad", "the value and the gradient of its sum, in one call"
    BACKWARD = "backward", "given dy for the result and the forward call's arguments"
    BACKWARD_FROM_OUTPUT = "backward_from_output", "the gradient, written in terms of the result y"

    def __init__(self, attribute: str, description: str) -> None:
        self.attribute, self.description = attribute, description

    def get_function(self, function: Any) -> Any:
        """Given `f`, return `f` itself for VALUE, or its attribute such as `f.grad.grad`."""
        return attrgetter(self.attribute)(function) if self.attribute else function


# The modes of a function that maps one array elementwise to another.
ELEMENTWISE_MODES = (
    DerivativeMode.GRAD,
    DerivativeMode.SECOND_DERIVATIVE,
    DerivativeMode.VALUE_AND_GRAD,
    DerivativeMode.BACKWARD,
)


class Summary(NamedTuple):
    """A function's formulas as text, for the cost table and the docs."""

    definition: str
    derivative: str
    range: str


class ParameterConstraint(NamedTuple):
    """How a parameter must compare with a constant, or with the parameter that `other` names."""

    parameter: str
    allowed: Comparison
    other: float | str
    message: str  # follows the parameter's name: "must be positive"


class Squeezed(NamedTuple):
    """Marks a body's result as a reduction with keepdims=False."""

    node: Node


class Probabilities(NamedTuple):
    """What a body receives for float labels, which have the shape of the data."""

    node: Node


class StaticArguments(NamedTuple):
    """Everything that a body's graph may depend on. It is the key of the trace cache."""

    # Each option's name, repr and value. The repr distinguishes 0.0 from −0.0.
    options: tuple[tuple[str, str, Any], ...] = ()
    operand_types: tuple[tuple[str, OperandType], ...] = ()  # only with NumPy semantics
    has_float_mask: bool = False
    absent_weights: frozenset[str] = frozenset()  # optional weights that are None
    is_pair: bool = False  # trace `pair_body` instead of `body`
    float_labels: frozenset[str] = frozenset()
    shape_patterns: tuple[tuple[str, ShapePattern], ...] = ()  # what a fused body has asked for


class Trace(NamedTuple):
    """A traced body. An input node's payload is its argument's name, or (name, chunk index)."""

    graph: Graph
    results: tuple[Node, ...]
    is_squeezed: tuple[bool, ...]  # for each result
    is_tuple: bool = False
    # Only `fuse` sets the rest.
    squeezed_operands: frozenset[str] = frozenset()  # combined with a keepdims=False reduction
    rank_conflicts: frozenset[str] = frozenset()  # squeezed, but also combined with full rows
    causal_inputs: tuple[Node, ...] = ()  # the arguments of softmax(…, causal=True)
    extremum_inputs: tuple[Node, ...] = ()  # the arguments of np.max and np.min
    shape_spec: ShapeSpec = ShapeSpec()
    is_total: bool = False  # only for a built-in: the result is 0-d, as it sums over the batch too

    @property
    def has_reduction_axes(self) -> bool:
        return has_reduction(self.results)


@dataclass(frozen=True, eq=False)
class OpDefinition:
    """The defaults suit a built-in function. `fuse` overrides some in a subclass."""

    name: str
    body: Callable[..., Any]
    modes: tuple[DerivativeMode, ...]  # besides VALUE
    summary: Summary | None = None

    # Arguments.
    constraints: tuple[ParameterConstraint, ...] = ()
    # Given the function's name and `args`, it raises for a call in another library's convention.
    check_positional_args: Callable[[str, tuple[Any, ...]], None] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # override those of `body`
    folds_defaults: bool = False  # default parameters get a kernel with them as constants
    forbids_mutual_broadcast: bool = False  # one operand must have the full broadcast shape
    masked_value: float | None = None  # the output at an element that a mask excludes
    split: SplitMode = SplitMode.NONE
    pair_body: Callable[[Node, Node], Node] | None = None  # an elementwise `body` for 2 chunks
    # If true, shapes and dtypes are those that NumPy computes for `body`: a result has the shape of
    # only the operands that it reads, and a reduction sees its operand before broadcasting.
    # Otherwise all operands are first broadcast together.
    has_numpy_semantics: bool = False

    # Gradients.
    default_wrt: tuple[str, ...] = ()  # parameters whose gradients `backward` returns by default
    always_accepts_wrt: bool = False  # even if only one argument is differentiable
    sums_gradients: bool = False  # to each argument's shape; otherwise only if `wrt` is given
    unused_results: frozenset[int] = frozenset()  # indices of results whose dy is ignored
    from_output: Callable[..., Node] | None = None  # `backward_from_output(dy, y, *parameters)`
    saves_output: bool = False  # autograd saves y, for a `from_output` that is as accurate
    from_output_constraints: tuple[ParameterConstraint, ...] = ()

    # Numerics.
    # A derivative that has saturated to 0 absorbs an infinite factor (see `ir/gradients.py`).
    # Turning this off saves a NaN test per vector.
    absorbs_infinite_gradients: bool = True
    # A body that is one composite op uses its `CompositeOp.chain`, which returns +0 where a
    # parameter of 0 makes the op constant. A plain product may return −0 or NaN there.
    uses_composite_chain: bool = True
    allows_approximation: bool = True  # nothing in `body` cancels; see `Program.allow_approximate`
    flushes_subnormals: bool = True  # row kernels may flush subnormal values to 0
    # The devices on which PyTorch's autocast runs the equivalent op in float32, or in 16 bits.
    autocast_to_float32: tuple[str, ...] = ()
    autocast_to_16_bits: tuple[str, ...] = ()

    # Documentation; see `docstrings.py`.
    doc: str = ""  # overrides the docstring of `body`
    paper: str = ""
    error_bounds: tuple[str, ...] = ()  # this and the next are constants from `error_bounds.py`
    tolerance_exceptions: tuple[tuple[int, str], ...] = ()
    error_description: str = ""  # for errors that those bounds do not cover

    _traces: dict[StaticArguments, Trace] = field(default_factory=dict)

    is_builtin = True  # for documentation and tools; kernels and shapes depend on the fields above

    @cached_property
    def signature(self) -> inspect.Signature:
        """The signature in VALUE mode, without annotations."""
        return inspect.Signature([
            p.replace(annotation=p.empty, default=self.defaults.get(p.name, p.default))
            for p in inspect.signature(self.body).parameters.values()
        ])  # fmt: skip

    @cached_property
    def roles(self) -> dict[str, Role]:
        parameters = inspect.signature(self.body).parameters.values()
        return {p.name: p.annotation.__metadata__[0] for p in parameters}

    def get_child_modes(self, mode: DerivativeMode) -> dict[str, DerivativeMode]:
        """Return the modes that are attributes of the function in `mode`, by attribute name."""
        if mode is DerivativeMode.VALUE:
            return {each.attribute: each for each in self.modes if "." not in each.attribute}
        return {"grad": DerivativeMode.SECOND_DERIVATIVE} if mode is DerivativeMode.GRAD else {}

    def get_names_with_role(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    @cached_property
    def optional_names(self) -> frozenset[str]:
        """The operands that may be None. They must broadcast to the data."""
        parameters = self.signature.parameters.values()
        return frozenset(
            p.name for p in parameters if p.default is None and self.roles[p.name].is_operand
        )

    @cached_property
    def jvp_functions(self) -> dict[tuple[str, ...], Any]:
        """The cache of `jvp.get_jvp_function`. Unlike a field, `replace` does not share it."""
        return {}

    @cached_property
    def accepts_several_axes(self) -> bool:
        parameters = inspect.signature(self.body).parameters.values()
        return any(p.annotation is Axes for p in parameters)

    def build_static_arguments(
        self, arguments: Mapping[str, Any], types: Mapping[str, OperandType], has_float_mask: bool
    ) -> StaticArguments:
        """An operand that is missing from `types` gets the type of its value in `arguments`."""
        option_names = self.get_names_with_role(*OPTION_ROLES)
        options = tuple((name, repr(arguments[name]), arguments[name]) for name in option_names)
        typed_roles = (Role.DATA, Role.WEIGHT) if self.has_numpy_semantics else ()
        operand_types = tuple(
            (name, types.get(name) or OperandType.from_value(arguments[name]))
            for name in self.get_names_with_role(*typed_roles)
        )
        optional_weights = self.optional_names.difference(self.get_names_with_role(Role.MASK))
        absent_weights = frozenset(name for name in optional_weights if arguments[name] is None)
        labels = types.keys() & self.get_names_with_role(Role.LABEL)
        float_labels = frozenset(name for name in labels if is_float(types[name].dtype))
        return StaticArguments(
            options, operand_types, has_float_mask, absent_weights, float_labels=float_labels
        )

    def trace(self, static_arguments: StaticArguments) -> Trace:
        if static_arguments not in self._traces:  # threads that race all use the first trace
            self._traces.setdefault(static_arguments, self._trace_body(static_arguments))
        return self._traces[static_arguments]

    def _trace_body(self, static_arguments: StaticArguments) -> Trace:
        graph = Graph()
        if static_arguments.is_pair:
            assert self.pair_body is not None
            (name,) = self.get_names_with_role(Role.DATA)
            result = self.pair_body(graph.input((name, 0)), graph.input((name, 1)))
            return Trace(graph, (result,), (False,))
        # The body sees only a float mask. The back end applies a boolean one.
        masks = () if static_arguments.has_float_mask else self.get_names_with_role(Role.MASK)
        absent = static_arguments.absent_weights.union(masks)
        arguments: dict[str, Any] = {
            name: graph.input(name) if role.is_operand and name not in absent else None
            for name, role in self.roles.items()
        }
        arguments |= {name: value for name, _, value in static_arguments.options}
        arguments |= {n: Probabilities(arguments[n]) for n in static_arguments.float_labels}
        try:
            returned = self.body(**arguments)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        is_squeezed = isinstance(returned, Squeezed)
        result = returned.node if is_squeezed else returned
        is_total = any(node.op is Op.BATCH_SUM for node in toposort([result]))
        return Trace(graph, (result,), (is_squeezed,), is_total=is_total)
