"""PyTorch tensors, eager autograd and `fastact.nn`."""

import copy
import ctypes
import pickle
import sys
from ctypes import c_int
from types import SimpleNamespace

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.ulp import bfloat16
from fastact_kernels.llvm.cpython_abi import get_function_address
from fastact_kernels.runtime import dlpack

from ..support import as_tuple, run_python
from .container_cases import rms_norm

torch = pytest.importorskip("torch")

from fastact.nn import Activation  # noqa: E402

from .torch_cases import CALLS, create_call, create_leaf  # noqa: E402

forward_ad = torch.autograd.forward_ad
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_tensors_are_not_copied():
    x = torch.linspace(-3, 3, 12).reshape(3, 4)
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        tensor = x.to(dtype, copy=True)
        torch.testing.assert_close(fa.silu(tensor.T), torch.nn.functional.silu(tensor.T))
        expected = tensor[:, ::2].relu()
        fa.relu(tensor[:, ::2], out=tensor[:, ::2])
        assert torch.equal(tensor[:, ::2], expected) and tensor[0, 1] < 0
    assert fa.logsumexp(x.bfloat16(), None).dtype == torch.bfloat16
    assert fa.relu(np.ones(2, bfloat16), out=torch.zeros(2, dtype=torch.bfloat16)).all()


def test_the_gpu_allocator_and_stream_getter_on_host_memory():
    table = dlpack.ExchangeTable.from_class(torch.Tensor)
    allocate = dlpack.create_output_allocator(table, 4, torch.empty(0).new_empty_strided)
    for shape, byte_strides, strides in [((2, 3), (), (3, 1)), ((2, 3), (4, 8), (1, 2))]:
        tensor, address = allocate(shape, byte_strides)
        assert (tensor.shape, tensor.stride(), tensor.data_ptr()) == (shape, strides, address)

    @ctypes.PYFUNCTYPE(c_int, c_int, c_int, ctypes.POINTER(ctypes.c_void_p))
    def get_stream(device_type, device_index, stream):
        stream[0] = 100 * device_type + device_index
        return 0

    mock_table = SimpleNamespace(get_current_stream=get_function_address(get_stream))
    assert dlpack.create_stream_getter(mock_table, 3)() == 203  # DLPack's code for CUDA is 2


def test_unsupported_tensors_are_rejected():
    x = torch.zeros(3)
    for tensor, message in [
        (x.to_sparse(), "x must be a dense tensor"),
        (x.to(torch.complex64), "x must be a dense tensor of real numbers"),
    ]:
        with pytest.raises(TypeError, match=f"relu: {message}"):
            fa.relu(tensor)
    with pytest.raises(ValueError, match="relu: out must be writeable"):
        fa.relu(x, out=x[:1].expand(3))


def test_autograd_detects_a_write_through_out():
    x = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()
    fa.sigmoid(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inputs_and_results_can_still_be_resized():
    x = torch.ones(3)
    y = fa.relu(x)
    for tensor in (x, y):
        assert tensor.resize_(1000)[:3].tolist() == [1, 1, 1]
        assert fa.relu(tensor.fill_(2)).sum() == 2000


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name):
    f, inputs = create_call(name)

    def call_flat(vector):
        """With one input and one output, each check compiles kernels for all gradients at once."""
        parts = zip(vector.split([x.numel() for x in inputs]), inputs, strict=True)
        outputs = as_tuple(f(*(part.view(x.shape) for part, x in parts)))
        return torch.cat([y.flatten() for y in outputs])

    vector = torch.cat([x.flatten() for x in inputs])
    assert torch.autograd.gradcheck(call_flat, vector)
    assert torch.autograd.gradgradcheck(call_flat, vector, fast_mode=True)


def test_a_call_of_backward_is_differentiable():
    dy, x, up = create_leaf(3, 4), create_leaf(3, 4, seed=1), create_leaf(4, seed=2)
    assert torch.autograd.gradcheck(fa.swiglu.backward, (dy, x, up))
    assert torch.autograd.gradcheck(fa.tanh.backward, (dy, up))  # dy is the larger
    assert torch.autograd.gradcheck(fa.tanh.backward, (up, x))


def test_a_physics_informed_network_trains():
    """Solve u′ = −u with u(0) = 1. The loss contains u′, so its gradient needs Mish″."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(1, 16), Activation("mish"), torch.nn.Linear(16, 1)
    network, t = torch.nn.Sequential(*layers).double(), torch.linspace(0, 1, 16).double()[:, None]
    optimizer = torch.optim.LBFGS(network.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        u = network(t.requires_grad_())
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        loss = (slope + u).square().mean() + (u[0, 0] - 1).square()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    torch.testing.assert_close(network(t), torch.exp(-t), rtol=0, atol=2e-3)


def test_an_activation_module_learns_copies_and_pickles():
    beta, x = torch.nn.Parameter(torch.ones(4, dtype=torch.float64)), create_leaf(3, 4)
    module = Activation("swish", beta=beta)
    module(x).sum().backward()
    (expected,) = torch.autograd.grad((x * torch.sigmoid(beta * x)).sum(), beta)
    torch.testing.assert_close(beta.grad, expected)
    assert repr(module) == "Activation(swish, beta=<shape (4,)>)"
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        clone.load_state_dict({"beta": torch.zeros(4)})
        torch.testing.assert_close(clone(x), x / 2)
    assert beta.tolist() == [1] * 4

    masked = Activation(fa.softmax, dim=0, mask=torch.arange(3)[:, None] > 1)
    assert [*masked.state_dict()] == ["mask"] and not [*masked.parameters()]
    assert masked(x)[:, 0].tolist() == [0, 0, 1]
    fused = pickle.loads(pickle.dumps(Activation(rms_norm, eps=0.0)))
    assert torch.equal(fused(beta, x), rms_norm(beta, x, 0.0))


def test_an_activation_module_rejects_invalid_arguments():
    for function, arguments, message in [
        (torch.tanh, {}, "function must be a fastact function"),
        ("elu", {"beta": 1.0}, "elu has no argument 'beta'"),
        ("elu", {"alpha": torch.nn.Parameter(torch.ones(()))}, "alpha of elu must be a real"),
        (fa.fuse(lambda x, training=True: x), {"training": False}, "is an attribute of"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Activation(function, **arguments)


def test_mixed_precision_gradients_have_their_tensors_dtypes():
    x = torch.full((300, 300), -1.0, dtype=torch.float16, requires_grad=True)
    weight = torch.nn.Parameter(torch.tensor([0.25]))
    fa.prelu(x, weight).sum().backward()
    assert weight.grad.tolist() == [-90000] and x.grad.dtype == torch.float16


def test_requires_grad_is_ignored_when_grad_is_disabled():
    x = torch.tensor([-1.0, 2], requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not fa.relu(x).requires_grad
            assert fa.relu.grad(x).tolist() == [0, 1]
        assert fa.relu(x).requires_grad  # the cached fast path must not skip autograd
    with torch.no_grad():
        assert fa.relu(x, out=x).tolist() == [0, 2]


def test_calls_that_autograd_cannot_record_raise():
    import pandas as pd

    x, plain = create_leaf(3), torch.ones(3, dtype=torch.float64)
    for call, message in [
        (lambda t: fa.tanh(t, out=plain.clone()), "cannot record out="),
        (lambda t: fa.tanh(plain, out=t * 1), "cannot record out="),
        (fa.tanh.grad, "cannot record a derivative"),
        (fa.tanh.value_and_grad, "cannot record a derivative"),
        (lambda t: fa.prelu(np.ones(3), t), "the data must be a tensor"),
        (lambda t: fa.prelu(pd.Series(np.ones(3)), t), "the data must be a tensor"),
    ]:
        call(plain.clone())
        with pytest.raises(TypeError, match=message):
            call(x)
    with pytest.raises(TypeError, match="tanh: too many positional arguments"):
        fa.tanh(x, plain)
    with pytest.raises(TypeError, match="elu: alpha must be a real number"):
        fa.elu(plain, create_leaf())


def test_a_third_derivative_raises():
    x = create_leaf(3)
    (first,) = torch.autograd.grad(fa.tanh(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    torch.testing.assert_close(second, -2 * x.tanh() / x.cosh() ** 2)
    with pytest.raises(TypeError, match="tanh: fastact has no third derivatives"):
        (second + x).sum().backward()


def count_python_frames(call):
    """Count the frames of fastact's own functions."""
    call(), call()
    modules = []
    sys.setprofile(lambda f, event, _: event == "call" and modules.append(f.f_globals["__name__"]))
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(module.startswith("fastact") for module in modules)


def test_eager_calls_enter_few_python_frames():
    x = create_leaf(3)
    plain = x.detach()
    assert count_python_frames(lambda: fa.tanh(plain)) == 0
    assert count_python_frames(lambda: torch.autograd.grad(fa.tanh(x), x, plain)) == 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # PyTorch's own use of it
@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_raises(requires_grad):
    x = torch.ones(2, requires_grad=requires_grad)
    fa.tanh(x)
    with forward_ad.dual_level():
        with pytest.raises(TypeError, match="no forward-mode derivatives"):
            fa.tanh(forward_ad.make_dual(x, torch.ones(2)))
        assert fa.tanh(x)[0].item() == pytest.approx(np.tanh(1))


def test_a_mutation_before_backward_is_detected_or_harmless():
    x, weight = create_leaf(3), np.full(3, 0.5)
    hidden = -x.abs()
    y = fa.prelu(hidden, weight)
    weight[:] = 9
    assert torch.autograd.grad(y.sum(), hidden, retain_graph=True)[0].tolist() == [0.5] * 3
    with torch.no_grad():
        fa.relu(hidden, out=hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_training_does_not_import_dynamo():
    run_python("""
        import sys, torch, fastact as fa
        fa.mish(torch.ones(2, requires_grad=True)).sum().backward()
        assert "torch._dynamo" not in sys.modules
    """)


@needs_gpu
def test_kernels_run_on_the_current_torch_stream():
    x = torch.randn(300, 1000, dtype=torch.bfloat16, device="cuda")
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # a launch on any other stream would run before x.normal_()
            x.normal_()
            torch.testing.assert_close(fa.softmax(x), x.softmax(-1))
            expected = x.relu()
            assert torch.equal(fa.relu(x, out=x), expected)


@needs_gpu
def test_a_cuda_graph_captures_a_multi_block_reduction():
    x, graph = torch.randn(1, 300_000, device="cuda"), torch.cuda.CUDAGraph()
    fa.softmax(fa.silu(x))
    with torch.cuda.graph(graph):
        y = fa.softmax(fa.silu(x))
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, torch.nn.functional.silu(x).softmax(-1), rtol=1e-5, atol=0)


@needs_gpu
@pytest.mark.parametrize("name", ["fused with a reduction", "beta", "scale and mask"])
def test_gradcheck_on_a_gpu(name):
    f, inputs = create_call(name)
    inputs = [tensor.detach().cuda().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(f, inputs)
    assert torch.autograd.gradgradcheck(f, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_softmax_saves_its_output_unless_that_is_16_bit(dtype):
    x = torch.linspace(-4, 4, 12, dtype=dtype).reshape(3, 4).requires_grad_()
    y, dy = fa.softmax(x, 0, scale=0.5), x.detach().cos()
    (saved,) = y.grad_fn.saved_tensors
    assert saved.data_ptr() == (y if dtype == torch.float32 else x).data_ptr()
    assert torch.equal(*torch.autograd.grad(y, x, dy), fa.softmax.backward(dy, x.detach(), 0, 0.5))
