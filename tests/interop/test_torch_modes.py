"""Autocast, TorchScript, subclasses and resized storages either work or raise a clear error."""

import io

import numpy as np
import pytest

import fastact as fa

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def test_a_parameter_as_a_default_gets_its_gradient():
    weight = torch.nn.Parameter(torch.tensor(2.0))
    f = fa.fuse(lambda x, a=weight: x * a)
    for expected in (6, 12):
        f(torch.tensor([1.0, 2, 3])).sum().backward()
        assert weight.grad == expected


def test_a_captured_parameter_is_rejected():
    weight = torch.nn.Parameter(torch.tensor(2.0))
    with pytest.raises(TypeError, match="make it an argument"):
        fa.fuse(lambda x: x * weight)(torch.ones(3))


def test_an_unused_output_contributes_nothing():
    x = torch.tensor([-1.0, 0, 4], requires_grad=True)
    fa.fuse(lambda x: (2 * x, np.sqrt(x)))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_a_loss_under_autocast_is_float32():
    logits = torch.zeros(16_384, 100, dtype=torch.float16, requires_grad=True)
    labels = torch.zeros(16_384, dtype=torch.long)
    fa.softmax_cross_entropy(logits.detach(), labels)  # a cached plan must not be used below
    with torch.autocast("cpu", torch.float16):
        assert fa.softmax_cross_entropy(logits.detach(), labels).dtype == torch.float32
        loss = fa.softmax_cross_entropy(logits, labels).sum() / 16_384
    assert loss.item() == pytest.approx(np.log(100))
    (loss * 65_536).backward()
    assert logits.grad[0, 0].item() == pytest.approx(-0.99 * 4, rel=1e-3)


TORCH_EQUIVALENTS = [
    (fa.softmax, lambda x: x.softmax(-1)),
    (fa.log_softmax, lambda x: x.log_softmax(-1)),
    (fa.logsumexp, lambda x: x.logsumexp(-1)),
    (fa.softplus, functional.softplus),
    (fa.exponential, torch.exp),
    (fa.gelu, functional.gelu),
    (lambda x: fa.prelu(x, x[0]), lambda x: functional.prelu(x, x[0])),
    (
        lambda x: fa.sigmoid_cross_entropy(x, x),
        lambda x: functional.binary_cross_entropy_with_logits(x, x, reduction="none"),
    ),
]


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_autocast_dtypes_match_pytorch(device, dtype):
    x = torch.linspace(0, 1, 12, dtype=dtype, device=device).reshape(3, 4)
    for function, equivalent in TORCH_EQUIVALENTS:
        assert function(x).dtype == dtype
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(function(x), equivalent(x))


def test_a_subclass_is_preserved():
    class Subclass(torch.Tensor):
        pass

    x = torch.linspace(-1, 1, 4).as_subclass(Subclass)
    for _ in range(3):
        assert type(fa.gelu(x)) is Subclass
    torch.testing.assert_close(fa.gelu(x), functional.gelu(x))
    assert type(fa.gelu(torch.nn.Parameter(torch.ones(2)))) is torch.Tensor


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_torchscript_exporter_is_rejected():
    class Model(torch.nn.Module):
        def forward(self, x):
            return fa.relu(x)

    fa.relu(torch.ones(3))
    with pytest.raises(TypeError, match=r"torch\.onnx\.export cannot record"):
        torch.onnx.export(Model(), (torch.ones(3),), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("byte_count", [0, 400])
def test_a_storage_that_is_too_small(byte_count):
    base, other = torch.ones(128), torch.ones(64)
    view = base[64:]
    fa.gelu(view, out=other)
    base.untyped_storage().resize_(byte_count)
    with pytest.raises(ValueError, match=f"x needs a storage of 512 bytes.* has {byte_count}"):
        fa.gelu(view, out=other)
    with pytest.raises(ValueError, match="out needs a storage of 512 bytes"):
        fa.gelu(other, out=view)


def test_a_dtensor_error_suggests_to_local():
    from torch.distributed.tensor import DeviceMesh, DTensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        x = DTensor.from_local(torch.ones(3), DeviceMesh("cpu", [0]))
        with pytest.raises(TypeError, match=r"x is a DTensor; pass x\.to_local\(\)"):
            fa.gelu(x)
    finally:
        torch.distributed.destroy_process_group()
