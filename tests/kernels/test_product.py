"""The slices of a dense product's last round, which only sums of thousands of terms reach."""

import pytest
import torch
import torch.nn.functional as F

from fkverify.kernels import _host, _product
from fkverify.kernels._launcher import BoundedCache
from fkverify.kernels.cross_entropy import linear_cross_entropy
from fkverify.kernels.mlp import gated_mlp
from fkverify.targets import pytorch


@pytest.fixture
def small_gpu(monkeypatch):
    """Seven programs take tiles of 64 x 64, and slice any sum. The result lists the kernels that are prepared."""
    names, prepare = [], _host.prepare_ends
    monkeypatch.setattr(_host, "prepare_ends", lambda *a, **kw: names.append(a[0].__name__) or prepare(*a, **kw))
    monkeypatch.setattr(_host, "is_real_gpu", lambda _: False)  # so that "auto" is Triton
    monkeypatch.setattr(_host, "plans", BoundedCache())
    monkeypatch.setattr(_host, "multiprocessors", lambda _: 7)
    monkeypatch.setattr(_product, "_HOPPER_SMALL", blocking := _product._HOPPER_SMALL._replace(is_persistent=True))
    monkeypatch.setattr(_product, "_HOPPER", blocking)
    monkeypatch.setattr(_product, "_FEWEST_SLICED_STEPS", 1)
    return names


def worst_row_of_d_x(ours, theirs, x, *others):
    """The largest relative error of a row."""
    wide = [each.double() if each.is_floating_point() else each for each in (x, *others)]
    got, exact = (
        torch.autograd.grad(function(first.requires_grad_(), *rest).sum(), first)[0]
        for function, (first, *rest) in ((ours, (x, *others)), (theirs, wide))
    )
    return float(((got - exact).norm(dim=1) / exact.norm(dim=1).clamp_min(1e-300)).max())


def operands(device, *shapes):
    torch.manual_seed(0)
    x, *weights = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes)
    return x, *(each / each.shape[1] ** 0.5 for each in weights)


def mlp_error(device, rows, hidden, inner):
    tensors = operands(device, (rows, hidden), (inner, hidden), (inner, hidden), (hidden, inner))
    return worst_row_of_d_x(gated_mlp, pytorch.gated_mlp, *tensors)


def loss_error(device, rows, ignored, hidden, classes):
    target = torch.randint(classes, (rows,), device=device).masked_fill(torch.arange(rows).to(device) < ignored, -100)
    tensors = *operands(device, (rows, hidden), (classes, hidden)), target
    return worst_row_of_d_x(linear_cross_entropy, lambda x, w, t: F.cross_entropy(F.linear(x, w), t), *tensors)


# Three roundings to bf16 give 0.003 or less, and the worst of a few hundred short rows about twice that.
MOST = 0.008


def test_two_products_in_one_sum(device, small_gpu):
    assert mlp_error(device, rows=150, hidden=136, inner=200) < MOST  # 9 tiles, of which 2 in 3 slices
    assert "tail_kernel" in small_gpu


@pytest.mark.parametrize("ignored", [0, 50, 160, 290], ids=["3 tiles", "1 tile", "none", "all tiles"])
def test_the_tail_follows_the_rows_that_count(device, small_gpu, ignored):
    assert loss_error(device, 300, ignored, hidden=72, classes=700) < MOST
    assert "tail_kernel" in small_gpu


@pytest.mark.xdist_group("gated_mlp-None")  # where the accuracy suite has compiled these kernels
def test_a_cluster_slices_as_a_program_does(device, small_gpu):
    """Three clusters take four tiles of 256 x 256."""
    pytest.importorskip("cutlass")
    if _host.architecture(torch.zeros(1, device=device)) != "sm_90":
        pytest.skip("the kernel is for Hopper")
    a, b = operands(device, (260, 136), (264, 136))
    _product.multiply((a,), (b,), _product.ProductForm(), out := a.new_empty((260, 264)), "cute")
    torch.testing.assert_close(out, (a.double() @ b.double().T).bfloat16(), rtol=2**-7, atol=1e-5)
    assert small_gpu == ["add_slices_kernel"]


@pytest.mark.gpu
def test_at_full_size():
    assert mlp_error("cuda", rows=2200, hidden=2056, inner=8200) < MOST
    assert max(loss_error("cuda", 2200, ignored, hidden=2056, classes=40000) for ignored in (0, 200, 2000)) < MOST


@pytest.mark.gpu
@pytest.mark.parametrize("counted", [0, 5, 700])
def test_slices_with_no_steps(counted):
    """So few rows count that some slices of the weight's gradient are empty."""
    x, weight = operands("cuda", (8200, 520), (6000, 520))
    target = torch.randint(6000, (8200,), device="cuda").masked_fill(torch.arange(8200).cuda() >= counted, -100)
    wide = weight.double().requires_grad_()
    loss = linear_cross_entropy(x, weight.requires_grad_(), target, reduction="sum", buffer_bytes=1 << 30)
    (got,) = torch.autograd.grad(loss, weight)
    (exact,) = torch.autograd.grad(F.cross_entropy(F.linear(x.double(), wide), target, reduction="sum"), wide)
    assert (got - exact).norm() <= MOST * exact.norm()
