"""The losses and their autograd gradients, against PyTorch's for every combination of options."""

import itertools

import pytest

import fastact as fa

from ..support import random_normal

torch = pytest.importorskip("torch")
functional = torch.nn.functional
for_each_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


def create_tensor(*shape, seed=0):
    return torch.from_numpy(random_normal(shape, float, seed))


def assert_same_loss(function, reference, logits, targets, **options):
    results = []
    for each in (function, reference):
        inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in (logits, targets)]
        loss = each(*inputs, **options)
        loss.backward(create_tensor(*loss.shape, seed=3))
        results.append([loss, *(x.grad for x in inputs)])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-14, equal_nan=True)


def compute_softmax_loss(logits, labels, **options):
    return fa.softmax_cross_entropy(logits, labels, dim=1, **options)


@for_each_reduction
@pytest.mark.parametrize("is_weighted", [False, True])
def test_softmax_loss(reduction, is_weighted):
    logits, labels = create_tensor(3, 4, 4), torch.arange(12).reshape(3, 4) % 4
    targets = [
        (labels.masked_fill(labels == 3, -100), -100),
        (torch.full_like(labels, -100), -100),
        (labels, 1),
        (torch.ones_like(labels), 1),
        (labels[:0], 1),
        (create_tensor(3, 4, 4, seed=1).softmax(1), -100),
    ]
    for (target, ignore_index), smoothing in itertools.product(targets, [0.2, 1.0, 0.0]):
        assert_same_loss(
            compute_softmax_loss, functional.cross_entropy, logits[: len(target)], target,
            reduction=reduction, ignore_index=ignore_index, label_smoothing=smoothing,
            weight=torch.tensor([0.5, 2, 0, 1]).double() if is_weighted else None,
        )  # fmt: skip


@for_each_reduction
def test_sigmoid_loss(reduction):
    logits, targets = create_tensor(3, 4), (create_tensor(3, 4, seed=1) / 3).clamp(0, 1)
    for pos_weight in [None, create_tensor(4, seed=2).abs(), create_tensor(3, 1, seed=2).abs()]:
        assert_same_loss(
            fa.sigmoid_cross_entropy, functional.binary_cross_entropy_with_logits, logits, targets,
            reduction=reduction, pos_weight=pos_weight,
        )  # fmt: skip


def test_reduced_16_bit_loss_is_float32():
    logits, labels = create_tensor(6, 5).bfloat16().requires_grad_(), torch.arange(6) % 5
    widened = logits.detach().float().requires_grad_()
    loss = fa.softmax_cross_entropy(logits, labels, reduction="mean")
    expected = functional.cross_entropy(widened, labels)
    (loss + expected).backward()
    torch.testing.assert_close([loss, logits.grad], [expected, widened.grad.bfloat16()])


def test_sparsemax_through_autograd():
    assert torch.autograd.gradcheck(fa.sparsemax, (create_tensor(4, 6) / 8).requires_grad_())


def test_second_derivatives():
    logits, targets = (create_tensor(3, 4, seed=seed).div(8).requires_grad_() for seed in (0, 1))
    labels, weight = torch.tensor([0, -1, 3]), create_tensor(4, seed=2).abs()
    options = {"reduction": "mean", "weight": weight, "label_smoothing": 0.2}
    for function in [
        lambda x, _: fa.sparsemax(x) ** 2,
        lambda x, _: fa.softmax_cross_entropy(x, labels, **options),
        lambda x, t: fa.softmax_cross_entropy(x, t, **options),
        lambda x, t: fa.sigmoid_cross_entropy(x, t, "mean", weight),
    ]:
        assert torch.autograd.gradgradcheck(function, (logits, targets))
