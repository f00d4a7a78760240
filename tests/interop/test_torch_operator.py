"""The operator: torch.compile, torch.export, make_fx, fake and meta tensors, and torch.func."""

import numpy as np
import pytest

import fastact as fa
from fastact import special

from ..support import as_tuple, run_python
from .container_cases import rms_norm

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from .torch_cases import CALLS, create_call, create_leaf  # noqa: E402

# PyTorch's tracers cause these warnings themselves.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore:The .grad attribute of a Tensor that is not a leaf"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
assert_close = torch.testing.assert_close
# One call for each rule of shape inference.
SHAPE_RULES = [
    "tanh", "glu", "maxout", "softmax_cross_entropy", "scale and mask", "a boolean mask",
    "fused with four outputs", "fused and causal", "a number as data", "xielu with parameters",
    "fused with parts", "a mean loss",
]  # fmt: skip
UNBATCHABLE = ["a mean loss", "fused with parts"]  # vmap calls these once for each sample


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.texts = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastact":
            self.texts.append(args[0])
            self.tensors = args[1]
        return operator(*args, **kwargs or {})


def sum_squares(f):
    return lambda *inputs: sum(y.square().sum() for y in as_tuple(f(*inputs)))


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    f, inputs = create_call(name)
    with OperatorRecorder() as recorder:
        f(*inputs)
    tensors = [t.detach().requires_grad_(t.requires_grad) for t in recorder.tensors]
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    checks += ["test_aot_dispatch_dynamic"] * (name in SHAPE_RULES)  # which is slow
    torch.library.opcheck(torch.ops.fastact.call, (recorder.texts[-1], tensors), test_utils=checks)


@pytest.mark.parametrize("name", SHAPE_RULES)
def test_per_sample_gradients(name):
    f, (first, *others) = create_call(name)
    batch, indices = torch.stack([first, first / 2, -first], -1), tuple(range(1 + len(others)))
    gradient = torch.func.grad(sum_squares(f), indices)
    with OperatorRecorder() as recorder:
        actual = torch.func.vmap(gradient, (-1, *[None] * len(others)))(batch, *others)
    assert len(recorder.texts) == 2 or name in UNBATCHABLE
    for k, sample in enumerate(batch.unbind(-1)):
        expected = torch.autograd.grad(sum_squares(f)(sample, *others), [sample, *others])
        assert_close([gradients[k] for gradients in actual], [*expected])


def test_vmap_of_a_reduction_over_a_scalar_does_not_reduce_the_batch():
    x = create_leaf(3).detach()
    assert_close(torch.func.vmap(fa.fuse(lambda x: np.sum(x * x, axis=-1)))(x), x * x)
    assert_close(torch.func.vmap(fa.softmax)(x), torch.ones_like(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # which forward mode imports
def test_jacobians_and_hessians():
    x, func = create_leaf(4).detach(), torch.func
    for f, reference in [(fa.tanh, torch.tanh), (fa.softmax, lambda x: x.softmax(-1))]:
        assert_close(func.jacrev(f)(x), func.jacrev(reference)(x))
        assert_close(func.jacrev(func.jacrev(f))(x), func.hessian(reference)(x))
        assert_close(func.vjp(f, x)[1](x), func.vjp(reference, x)[1](x))
    with pytest.raises(TypeError, match="no forward-mode derivatives"):
        func.jvp(fa.tanh, (x,), (x,))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_calls_and_out(mode):
    def compute(x, out):
        fa.tanh.grad(x, out=out)
        return fa.softmax_cross_entropy(fa.tanh(x), [0, 1, 2])

    compute(create_leaf(3, 4).detach(), out := torch.empty(3, 4).double())  # a cached plan
    graph, x = make_fx(compute, tracing_mode=mode)(torch.zeros_like(out), out), out.clone()
    expected = torch.nn.functional.cross_entropy(x.tanh(), torch.arange(3), reduction="none")
    assert_close(graph(x, out), expected)
    assert_close(out, x.cosh() ** -2)


def test_meta_tensors_are_validated():
    x = torch.empty(6, 4, dtype=torch.bfloat16, device="meta")
    y = fa.glu(x, dim=0)
    assert (y.shape, y.dtype, y.device) == ((3, 4), x.dtype, x.device)
    with pytest.raises(ValueError, match=r"gate \(6, 4\) and up \(3, 4\) do not broadcast"):
        fa.swiglu(x, y)
    with pytest.raises(ValueError, match=r"out must have shape \(6, 4\), got \(3, 4\)"):
        fa.tanh(x, out=y)


def test_fake_and_real_outputs_have_the_same_strides():
    transposed, expanded = create_leaf(2, 4, 3).detach().mT, torch.ones(4).double().expand(2, 3, 4)
    for f, *inputs in [
        (fa.tanh, transposed), (fa.glu, transposed), (fa.swiglu, expanded, transposed),
        (fa.logsumexp, transposed.permute(2, 1, 0)),
    ]:  # fmt: skip
        with OperatorRecorder():
            actual = f(*inputs)
        metas = (t.new_empty_strided(t.shape, t.stride(), device="meta") for t in inputs)
        assert actual.stride() == f(*metas).stride()
        assert_close(actual, f(*inputs))


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def test_export_keeps_equal_lengths_independent():
    def compute(x, labels):
        scaled = fa.softmax(x, scale=x.shape[1] ** -0.5)
        return fa.softmax_cross_entropy(scaled, labels), fa.glu(torch.cat([x, x]), 0)

    rows, columns = torch.export.Dim("rows"), torch.export.Dim("columns")
    example = create_leaf(4, 4).detach(), torch.arange(4)
    shapes = {0: rows, 1: columns}, {0: rows}
    program = torch.export.export(Wrapper(compute), example, dynamic_shapes=shapes)
    inputs = create_leaf(3, 7).detach(), torch.arange(3)
    assert_close(program.module()(*inputs), compute(*inputs))


def test_an_exported_loss_follows_autocast():
    inputs = torch.zeros(3, 4, dtype=torch.float16), torch.arange(3)
    module = torch.export.export(Wrapper(fa.softmax_cross_entropy), inputs).module()
    assert module(*inputs).dtype == torch.float16
    with torch.autocast("cpu"):
        assert module(*inputs).dtype == torch.float32


def test_compiled_code_sees_state_changes_and_default_parameters():
    state, weight = {"gain": 1.0}, torch.nn.Parameter(torch.tensor(2.0).double())
    f, x = fa.fuse(lambda x, a=weight: state["gain"] * a * x), create_leaf(3)
    compiled = torch.compile(lambda x: f(x) + special.erfc(x), fullgraph=True, backend="aot_eager")
    for state["gain"] in (1.0, 3.0, 1.0):
        y = compiled(x)
        assert_close(y, state["gain"] * 2 * x + x.erfc())
        assert_close(torch.autograd.grad(y.sum(), weight)[0], state["gain"] * x.sum())


def test_a_changing_parameter_is_compiled_twice():
    x = create_leaf(3).detach()
    compiled = torch.compile(lambda x, beta: fa.swish(x, beta), fullgraph=True, backend="aot_eager")
    for index, beta in enumerate([0.5, 0.7, 0.9]):
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_close(compiled(x, beta), x * torch.sigmoid(beta * x))


def test_compiled_code_may_fall_back_to_eager_calls():
    def compute(x):
        for _ in range(2):
            torch._dynamo.graph_break()  # in a loop, so Dynamo skips this frame
            x = rms_norm(x, x)
        return x

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    x, graphs = create_leaf(3), []
    assert_close(torch.compile(compute, backend=record_graph)(x), compute(x))
    assert all("call_fastact" in graph.code for graph in graphs)
    result = torch.compile(lambda x: (x + 1, fa.tanh(np.zeros(2))), backend="eager")(x)[1]
    assert type(result) is np.ndarray


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_transformer_compiles_exports_and_loads(device, tmp_path):
    """In new processes, so that the first call is made under torch.compile."""
    code = """
        import sys
        from tests.interop.torch_transformer import *

        device, directory = sys.argv[1:]
        model = Transformer().to(device, torch.float64)
        batch = create_batch(3, device)
        loss = torch.compile(model, fullgraph=True)(*batch)
        assert_same_loss_and_gradients(loss, model.compute_reference(*batch), [*model.parameters()])

        shapes = [{0: torch.export.Dim("batch")}] * 2
        program = torch.export.export(model, batch, dynamic_shapes=shapes)
        torch.export.save(program, f"{directory}/model.pt2")
        batch = create_batch(6, device)
        torch.save((batch, model.compute_reference(*batch)), f"{directory}/expected.pt")
    """
    run_python(code, device, str(tmp_path))
    code = """
        import sys, pytest, torch, fastact.nn

        module = torch.export.load(f"{sys.argv[1]}/model.pt2").module()
        batch, expected = torch.load(f"{sys.argv[1]}/expected.pt")

        @fastact.fuse
        def normalize(x, weight):
            return x * weight

        with pytest.raises(LookupError, match="'normalize', but none with that name and the same"):
            module(*batch)
        from tests.interop.torch_transformer import Transformer, assert_same_loss_and_gradients

        torch.testing.assert_close(loss := module(*batch), expected)
        model = Transformer().to(expected)
        model.load_state_dict(module.state_dict(keep_vars=True), assign=True)
        parameters = [*model.parameters()]
        assert_same_loss_and_gradients(loss, model.compute_reference(*batch), parameters)
    """
    run_python(code, str(tmp_path))


def test_meta_and_cpu_tensors_do_not_mix():
    x, weight = torch.ones(4, 6), torch.ones(6, device="meta")
    with pytest.raises(TypeError, match="x is on cpu but weight is on meta"):
        fa.layer_norm(x, weight)
    assert fa.swiglu(torch.tensor(1.0), weight).is_meta


def test_compiles_a_transform_whose_function_has_no_docstring_yet():
    function, x = fa.fuse(lambda x: fa.tanh(x)), torch.randn(3)
    jacobian = torch.compile(
        lambda x: torch.func.jacrev(function)(x), backend="eager", fullgraph=True
    )
    assert_close(jacobian(x), torch.diag(1 - torch.tanh(x) ** 2))
    assert "backward" in function.__doc__


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_compiles_numpy_scalars_and_keepdims():
    alpha, x = np.float64(2), torch.randn(4, 6)

    def model(x):
        return special.logsumexp(fa.elu(x, alpha), axis=-1, keepdims=True)

    expected = torch.nn.functional.elu(x, 2).logsumexp(-1, keepdim=True)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected)


def test_vmap_of_a_reduced_loss_over_an_empty_batch():
    losses = torch.vmap(lambda x: fa.sigmoid_cross_entropy(x, x, "mean"))(torch.ones(0, 3))
    assert losses.shape == (0,)


def test_errors_name_the_users_argument():
    x = torch.ones(2, 3)
    with pytest.raises(TypeError, match=r"alpha must be a real number, got Tensor; .*fuse"):
        torch.vmap(lambda alpha: fa.elu(x, alpha))(torch.ones(3))
    weight = torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match=r"weight has no gradient; pass weight.detach\(\)"):
        fa.softmax_cross_entropy(x, torch.arange(2), weight=weight).sum().backward()
    with pytest.raises(TypeError, match="omit PyTorch's normalized_shape"):
        fa.layer_norm(x, x.shape[-1:], weight)
