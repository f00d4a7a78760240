"""Encode a `FlatCall` as the operator's string argument, which a saved program contains.

The text is JSON. It names a built-in by its module and name, and a fused function by its name and
a digest of its trace. Decoding only selects among the functions that the process has defined.
"""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from fastact_kernels.ir.graph import Graph, Node, toposort

from ... import _fuse
from ..._dispatch.function import Function
from ..._frontend.schema import TracedOp
from .derivation import derive_function, list_steps
from .flat_call import FlatCall
from .placeholders import validate_call


class DecodedCall(NamedTuple):
    call: FlatCall
    is_tuple: bool  # whether the function returns a tuple


# By their text. It keeps a traced function alive, since a compiled graph may call it at any time.
_calls: dict[str, DecodedCall] = {}


def _compute_digest(traced_op: TracedOp, *others: Any) -> str:
    """Return a text that is equal, in any process, for equal traces and equal `others`."""
    index = {node: k for k, node in enumerate(toposort(traced_op.trace.results))}

    def describe(value: Any) -> Any:
        match value:
            case Node():
                return index.get(value)
            case Graph():
                return None
            case tuple() | list():
                return [*map(describe, value)]
            case frozenset() | set():
                return sorted(map(describe, value), key=repr)
            case Mapping():
                return describe([*value.items()])
        if callable(value):  # whose repr would have an address
            return getattr(value, "name", None) or getattr(value, "__qualname__", None)
        return repr(value)

    nodes = [(node.op.name, node.payload, node.args) for node in index]
    description = describe([nodes, traced_op.trace, traced_op.roles, others])
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def encode_call(call: FlatCall, tensors: Sequence[Any]) -> str:
    """Raise if the call is invalid. Its constants must be JSON values, or tuples of them."""
    traced_op, (root, steps) = validate_call(call, tensors).traced_op, list_steps(call.function)
    fields: dict[str, Any] = {"function": root.name, "steps": steps}
    if root.schema.definition.is_builtin:
        fields["module"] = root.__module__
    else:
        fields["digest"] = _compute_digest(traced_op)
        # Two functions may have the same trace for different dtypes or ranks, and not for the same
        # ones. This gives them separate entries in `_calls`.
        fields["variant"] = _compute_digest(traced_op, traced_op.static_arguments)
    text = json.dumps(fields | {"tensors": call.tensor_names, "constants": call.constants})
    _calls.setdefault(text, DecodedCall(call, traced_op.is_tuple))
    return text


def _list_candidates(fields: dict[str, Any]) -> Iterator[Function[...]]:
    if "module" in fields:
        namespace = vars(sys.modules.get(fields["module"], sys))
        if isinstance(function := namespace.get(fields["function"]), Function):
            yield function
    else:
        for function in [*_fuse._functions_by_token.values()]:
            if function.name == fields["function"]:
                yield function._select_version()


def decode_call(text: str, tensors: Sequence[Any]) -> DecodedCall:
    if (decoded := _calls.get(text)) is not None:
        return decoded
    fields = json.loads(text)
    items = fields["constants"].items()
    constants = {name: tuple(value) if type(value) is list else value for name, value in items}
    for root in _list_candidates(fields):
        try:
            function = reduce(derive_function, fields["steps"], root)
            call = FlatCall(function, constants, tuple(fields["tensors"]))
            traced_op = validate_call(call, tensors).traced_op
        except (KeyError, TypeError, ValueError):
            if "module" in fields:
                raise
            continue  # another fused function with the same name
        if "module" in fields or _compute_digest(traced_op) == fields["digest"]:
            return _calls.setdefault(text, DecodedCall(call, traced_op.is_tuple))
    if "module" in fields:
        raise LookupError(
            f"the program calls {fields['function']!r}, which this version of fastact does not "
            "have; install the version that exported it"
        )
    raise LookupError(
        f"the program calls the fused function {fields['function']!r}, but none with that name "
        "and the same body is defined; import the module that defines it"
    )
