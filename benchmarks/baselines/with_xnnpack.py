"""The XNNPACK baseline: LiteRT's `invoke` on a one-operator model whose input is already set."""

from collections.abc import Iterator

import flatbuffers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from . import Call, Request

TENSOR_TYPES = {"float32": schema.TensorType.FLOAT32, "float16": schema.TensorType.FLOAT16}
# The LiteRT operator, the type of its options table (if any), and that table's fields.
OPERATORS = {
    "sigmoid": ("LOGISTIC", None, {}),
    "tanh": ("TANH", None, {}),
    "relu": ("RELU", None, {}),
    "relu6": ("RELU6", None, {}),
    "hard_tanh": ("RELU_N1_TO_1", None, {}),
    "hard_swish": ("HARD_SWISH", None, {}),
    "elu": ("ELU", None, {}),
    "leaky_relu": ("LEAKY_RELU", "LeakyReluOptions", {"alpha": 0.01}),
    "gelu": ("GELU", "GeluOptions", {"approximate": False}),
    "gelu_tanh": ("GELU", "GeluOptions", {"approximate": True}),
    "softmax": ("SOFTMAX", "SoftmaxOptions", {"beta": 1.0}),
}


def create_table(type_name: str, **fields):
    """Return a FlatBuffers table of the LiteRT schema."""
    table = getattr(schema, f"{type_name}T")()
    vars(table).update(fields)
    return table


def serialize_model(name: str, shape: tuple[int, ...], tensor_type: int) -> bytes:
    operator_name, options, fields = OPERATORS[name]
    opcode = getattr(schema.BuiltinOperator, operator_name)
    operator = create_table("Operator", inputs=[0], outputs=[1])
    if options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = create_table(options, **fields)
    tensors = [create_table("Tensor", shape=list(shape), type=tensor_type, name=n) for n in "xy"]
    graph = create_table("SubGraph", tensors=tensors, inputs=[0], outputs=[1], operators=[operator])
    code = create_table("OperatorCode", builtinCode=opcode, deprecatedBuiltinCode=min(opcode, 127))
    empty = create_table("Buffer")
    model = create_table(
        "Model", version=3, operatorCodes=[code], subgraphs=[graph], buffers=[empty]
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class _LazyOutput:
    """Copies the result out only on conversion to an array, so the copy is not timed."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter

    def __array__(self, dtype=None, copy=None):
        return self._interpreter.get_tensor(1)


def create_implementations(request: Request) -> Iterator[Call]:
    x = request.x
    if request.name not in OPERATORS or x.dtype.name not in TENSOR_TYPES or request.mode != "value":
        return
    if request.options or not request.is_dense or not request.may_preallocate:
        return
    try:
        content = serialize_model(request.name, x.shape, TENSOR_TYPES[x.dtype.name])
        interpreter = Interpreter(model_content=content, num_threads=request.thread_count)
        interpreter.allocate_tensors()
    except RuntimeError:  # no kernel for this dtype
        return
    # Without a DELEGATE node, LiteRT would run its own kernel instead of XNNPACK's.
    if any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details()):
        interpreter.set_tensor(0, x)
        output = _LazyOutput(interpreter)
        yield lambda: interpreter.invoke() or output
