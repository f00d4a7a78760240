"""`np.matrix` adapter. Outputs are matrices too, because `*` differs between the two types.

As with `matrix.sum`, a reduction over one axis returns a row or column matrix.
"""

from typing import Any

import numpy as np

from fastact_kernels.runtime.plan import OperandFlags

from .call import ContainerCall


def apply(call: ContainerCall) -> list[Any]:
    data = [call.operands[name] for name in call.label_sources]
    has_matrix = any(isinstance(operand, np.matrix) for operand in data)
    axes = call.get_reduction_axes(2) if has_matrix and max(map(np.ndim, data)) == 2 else ()

    def unwrap(value: Any, flags: OperandFlags) -> Any:
        value = np.asarray(value) if isinstance(value, np.matrix) else value
        if OperandFlags.SQUEEZED in flags and len(axes) == 1 and getattr(value, "ndim", 0) == 2:
            return value.squeeze(axes) if value.shape[axes[0]] == 1 else value
        return value

    def wrap(result: Any, flags: OperandFlags) -> Any:
        if OperandFlags.SQUEEZED in flags and len(axes) == 1 and result.ndim == 1:
            result = np.expand_dims(result, axes)
        is_matrix = has_matrix and type(result) is np.ndarray and result.ndim == 2
        return result.view(np.matrix) if is_matrix else result

    operand_flags = call.traced_op.operand_flags
    output_flags = list(map(call.get_output_flags, call.traced_op.outputs))
    operands = {name: unwrap(value, operand_flags[name]) for name, value in call.operands.items()}
    results = call.replace_operands(operands, list(map(unwrap, call.outs, output_flags))).run()
    return list(map(wrap, results, output_flags))
