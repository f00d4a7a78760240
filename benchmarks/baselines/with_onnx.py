"""The ONNX Runtime baseline, fully optimised, with and without I/O binding. Forward only."""

from collections.abc import Iterator

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.helper import make_node

from fastact.accuracy.references import GATES

from . import Call, Request

OPERATORS = {
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "softsign": ("Softsign", {}),
    "relu": ("Relu", {}),
    "leaky_relu": ("LeakyRelu", {}),
    "elu": ("Elu", {}),
    "softplus": ("Softplus", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "mish": ("Mish", {}),
    "selu": ("Selu", {}),
    "celu": ("Celu", {}),
    "hard_swish": ("HardSwish", {}),
    "hard_sigmoid": ("HardSigmoid", {"alpha": 1 / 6}),
    "softmax": ("Softmax", {}),
    "log_softmax": ("LogSoftmax", {}),
}


def build_nodes(name: str, options: dict, x: np.ndarray, y: str = "y") -> tuple[list, dict]:
    """Return the nodes that compute the value named `y` from x0 (and x1), and their constants."""
    if options.get("causal"):
        mask = np.triu(np.full(x.shape[-2:], -np.inf, x.dtype), 1)
        nodes = [make_node("Mul", ["x0", "scale"], ["a"]), make_node("Add", ["a", "mask"], ["z"])]
        constants = {"scale": np.array(options["scale"], x.dtype), "mask": mask}
        return [*nodes, make_node("Softmax", ["z"], [y])], constants
    if name in GATES:
        return [*build_nodes(GATES[name], {}, x, "f")[0], make_node("Mul", ["f", "x1"], [y])], {}
    if name in ("silu", "swish"):  # the optimiser fuses these two nodes
        return [make_node("Sigmoid", ["x0"], ["s"]), make_node("Mul", ["x0", "s"], [y])], {}
    if name in OPERATORS:
        operator, attributes = OPERATORS[name]
        return [make_node(operator, ["x0"], [y], **attributes, **options)], {}
    return [], {}


def create_implementations(request: Request) -> Iterator[Call]:
    x = request.x
    nodes, constants = build_nodes(request.name, request.options, x)
    if not nodes or request.mode != "value" or x.dtype.kind != "f" or not request.is_dense:
        return
    feeds = {f"x{k}": array for k, array in enumerate(request.arrays)}
    element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    *inputs, output = (
        helper.make_tensor_value_info(name, element_type, x.shape) for name in (*feeds, "y")
    )
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    model = helper.make_model(
        helper.make_graph(nodes, request.name, inputs, [output], initializers),
        opset_imports=[helper.make_opsetid("", 20)],
        ir_version=9,
    )
    session_options = ort.SessionOptions()
    session_options.intra_op_num_threads = request.thread_count
    session_options.log_severity_level = 4
    # Otherwise its idle threads spin while the next library is timed.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    errors = ort.capi.onnxruntime_pybind11_state
    try:
        session = ort.InferenceSession(model.SerializeToString(), session_options)
    except (errors.NotImplemented, errors.InvalidGraph):  # no kernel for this dtype
        return
    yield lambda: session.run(None, feeds)
    if request.may_preallocate:
        out, binding = np.empty_like(x), session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y", "cpu", 0, x.dtype, x.shape, out.ctypes.data)
        yield lambda: session.run_with_iobinding(binding) or out
