"""A function's Jacobian-vector product, from which a double backward pass is built.

Let g = f.backward(dy, x), and let u be the gradient with respect to g. Then ⟨u, g⟩ = ⟨dy, J·u⟩, so
the gradient of dy is J·u, and that of x is the backward pass of J·u. J·u is an ordinary function of
f's arguments and the *tangents* u, so it needs nothing new from lowering or the back ends.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from fastact_kernels.composites.deferred import attach_backward_rules
from fastact_kernels.ir.autodiff import compute_jvp
from fastact_kernels.ir.graph import Graph, Node, rewrite, toposort
from fastact_kernels.ir.ops import Op

from .._frontend.definition import DerivativeMode, OpDefinition, Role, StaticArguments, Trace
from .._frontend.shape_spec import get_chunks
from .function import Function


@dataclass(frozen=True, eq=False, kw_only=True)
class _JvpDefinition(OpDefinition):
    primal: OpDefinition
    tangent_names: Mapping[str, str]  # by the name of the primal's argument

    @property
    def is_builtin(self) -> bool:  # type: ignore[override]
        return self.primal.is_builtin

    @cached_property
    def signature(self) -> inspect.Signature:
        *parameters, out = self.primal.signature.parameters.values()
        tangents = [inspect.Parameter(name, out.kind) for name in self.tangent_names.values()]
        return inspect.Signature([*parameters, *tangents, out])

    @cached_property
    def roles(self) -> dict[str, Role]:
        roles = dict(self.primal.roles)
        for name, tangent_name in self.tangent_names.items():
            is_weight = roles[name] in (Role.MASK, Role.LABEL)  # a float mask, or probabilities
            roles[tangent_name] = Role.WEIGHT if is_weight else roles[name]
        return {name: roles[name] for name in self.signature.parameters}

    def build_static_arguments(self, *args: Any, **kwargs: Any) -> StaticArguments:
        return self.primal.build_static_arguments(*args, **kwargs)

    def _trace_body(self, static_arguments: StaticArguments) -> Trace:
        trace, graph, names = self.primal.trace(static_arguments), Graph(), self.tangent_names
        results = rewrite(trace.results, graph, lambda *_: None)  # threads share the primal's graph
        invariants = self.get_names_with_role(Role.PARAMETER, Role.ROW_PARAMETER, Role.LABEL)
        invariants = [name for name in invariants if name not in static_arguments.float_labels]
        try:
            tangents = iter(attach_backward_rules(compute_jvp(
                [chunk for result in results for chunk in get_chunks(result)],
                self._create_input_tangents(results),
                [*set(invariants) - static_arguments.float_labels, *trace.shape_spec.lengths],
                self.absorbs_infinite_gradients,
            )))  # fmt: skip
        except NotImplementedError as error:
            message = f"{self.name}: {error}; write it with NumPy functions instead"
            raise TypeError(message) from None

        def assemble_result(result: Node) -> Node:
            chunks = tuple(next(tangents) for _ in get_chunks(result))
            is_concatenation = result.op is Op.CONCATENATE
            return graph.node(result.op, chunks, result.payload) if is_concatenation else chunks[0]

        def extend_names(operands: frozenset[str]) -> frozenset[str]:
            return operands.union(names[name] for name in operands if name in names)

        def extend_mapping[T](by_name: Mapping[str, T]) -> dict[str, T]:
            return {**by_name, **{names[name]: by_name[name] for name in by_name if name in names}}

        spec = trace.shape_spec
        return trace._replace(  # a tangent is shaped and viewed like its argument
            graph=graph,
            results=tuple(map(assemble_result, results)),
            squeezed_operands=extend_names(trace.squeezed_operands),
            rank_conflicts=extend_names(trace.rank_conflicts),
            shape_spec=spec._replace(
                patterns=extend_mapping(spec.patterns), views=extend_mapping(spec.views)
            ),
        )

    def _create_input_tangents(self, results: Sequence[Node]) -> dict[Node, Node]:
        """Map each input node of a differentiated argument, or of its chunk, to its tangent's."""
        tangents = {}
        for node in toposort(results):
            if node.op is Op.INPUT:
                name, *index = node.payload if isinstance(node.payload, tuple) else [node.payload]
                if label := self.tangent_names.get(name):
                    tangents[node] = node.graph.input((label, *index) if index else label)
        return tangents


def get_tangent_name(function: Function[...], name: str) -> str:
    """Return the keyword of the tangent of argument `name`. No argument of `function` has it."""
    prefix = "tangent_"
    while any(other.startswith(prefix) for other in function.schema.definition.roles):
        prefix += "_"
    return prefix + name


def get_jvp_function(function: Function[...], names: Sequence[str]) -> Function[...]:
    """Return the function J·u, where J is the Jacobian with respect to the arguments `names`.

    It has the signature of `function`, plus a keyword-only tangent for each name, which must have
    that argument's shape. Its `backward` returns second-order gradients.
    """
    primal, key = function.schema.definition, tuple(names)
    if key not in primal.jvp_functions:
        primal.jvp_functions.setdefault(key, Function(_define_jvp(function, key), __name__))
    jvp: Function[...] = primal.jvp_functions[key]
    return jvp


def _define_jvp(function: Function[...], names: tuple[str, ...]) -> _JvpDefinition:
    primal, allowed = function.schema.definition, function.schema.differentiable_names
    if isinstance(primal, _JvpDefinition):
        raise TypeError(f"{primal.primal.name}: fastact has no third derivatives")
    if not names or not set(names) <= set(allowed):
        raise ValueError(f"{primal.name}: names must be one or more of {allowed}, got {names!r}")
    inherited = {field.name: getattr(primal, field.name) for field in fields(OpDefinition)}
    overrides: dict[str, Any] = {
        "name": f"{primal.name}.jvp",
        "modes": (DerivativeMode.BACKWARD,),
        "summary": None,
        "folds_defaults": False,
        "masked_value": None if primal.masked_value is None else 0.0,
        "always_accepts_wrt": True,
        "from_output": None,
        "saves_output": False,
        # `CompositeOp.chain` covers a built-in, whose body has no factor that could overflow.
        "absorbs_infinite_gradients": not primal.uses_composite_chain,
        "autocast_to_float32": (),
        "autocast_to_16_bits": (),
        "_traces": {},
    }
    tangent_names = {name: get_tangent_name(function, name) for name in names}
    return _JvpDefinition(**inherited | overrides, primal=primal, tangent_names=tangent_names)
