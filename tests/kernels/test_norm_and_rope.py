"""The calls of `rms_norm` and `rope` that their ops' cases do not make."""

import pytest
import torch
import torch.nn.functional as F

from fkverify.kernels import _host, _launcher
from fkverify.kernels.norm import RMSNorm, rms_norm
from fkverify.kernels.rope import _launch, rms_norm_rope, rope
from fkverify.targets import pytorch


def leaf(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


def with_gradients(outputs, *leaves):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return outputs, torch.autograd.grad(sum(each.sin().sum() for each in outputs), leaves)


@pytest.mark.parametrize(("shape", "affine"), [(6, True), ((5, 6), True), (6, False)])
def test_the_module_is_torchs(device, shape, affine):
    theirs, ours = (kind(shape, elementwise_affine=affine, device=device) for kind in (torch.nn.RMSNorm, RMSNorm))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())
    x = (torch.randn(5, 3, 6, device=device) / 1000).transpose(0, 1).requires_grad_()  # so small that eps matters
    got, wanted = (with_gradients(each(x), x, *each.parameters()) for each in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("used", [0, 1], ids=["the result alone", "the sum alone"])
def test_with_a_residual_and_one_result_unused(device, used):
    x, residual = leaf(device, 3, 8), leaf(device, 3, 8)
    got, wanted = rms_norm(x, 8, residual=residual), (F.rms_norm(x + residual, (8,)), x + residual)
    torch.testing.assert_close(*(with_gradients(each[used], x, residual) for each in (got, wanted)))


def test_a_second_derivative_of_the_norm_is_refused(device):
    x = leaf(device, 3, 8)
    (d_x,) = torch.autograd.grad(rms_norm(x, 8).sin().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        d_x.sum().backward()


def test_rope_in_either_order_of_dimensions_and_its_second_derivative(device):
    q, k = leaf(device, 2, 5, 4, 6), leaf(device, 2, 5, 2, 6)
    cos, sin = torch.randn(2, 5, 6, device=device)
    wanted = tuple(
        each.transpose(1, 2) for each in pytorch.rope(q.transpose(1, 2), k.transpose(1, 2), cos[None], sin[None])
    )

    def second(outputs):
        (d_q,) = torch.autograd.grad(outputs[0].sin().sum(), q, create_graph=True)
        return outputs, torch.autograd.grad(d_q.square().sum(), q)

    torch.testing.assert_close(second(rope(q, k, cos, sin, unsqueeze_dim=2)), second(wanted), rtol=1e-4, atol=1e-4)
    assert rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)[0].transpose(1, 2).is_contiguous()


def test_rope_gives_the_same_bits_when_it_divides_in_64_bits(device, monkeypatch):
    tensors = leaf(device, 2, 3, 5, 6), leaf(device, 2, 1, 5, 6), *torch.randn(2, 5, 6, device=device)
    wanted = rope(*tensors)
    monkeypatch.setattr(_host, "plans", _launcher.BoundedCache())
    monkeypatch.setattr(_launch, "_HUGE", 1)
    assert all(map(torch.equal, rope(*tensors), wanted))


X, HEADS, TABLE = torch.zeros(3, 4), torch.zeros(2, 3, 5, 4), torch.zeros(1, 5, 4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: rms_norm(X, 3), r"input of shape \[3, 4\] does not end in normalized_shape \[3\]"),
        (lambda: rms_norm(X.double(), 4), "input has dtype torch.float64"),
        (lambda: rms_norm(X, 4, X), r"weight must have shape \[4\]"),
        (lambda: rms_norm(X, 4, eps=-1.0), "eps must be 0 or more"),
        (lambda: rms_norm(X, 4, residual=X.half()), "residual has dtype torch.float16"),
        (lambda: rms_norm(X, 4, residual=X[:1]), r"residual must have shape \[3, 4\]"),
        (lambda: rope(HEADS[..., :3], HEADS, TABLE, TABLE), "with an even size"),
        (lambda: rope(HEADS, HEADS[:1], TABLE, TABLE), "in its heads alone"),
        (lambda: rope(HEADS, HEADS, TABLE[..., :2], TABLE), r"cos must have shape \[2 or 1, 5, 4\]"),
        (lambda: rope(HEADS, HEADS, TABLE, TABLE[0]), "sin has shape"),
        (lambda: rope(HEADS, HEADS, TABLE, TABLE, 3), "unsqueeze_dim must be 1 or 2"),
        (lambda: rope(HEADS, HEADS, TABLE.clone().requires_grad_(), TABLE), "cos or sin requires a gradient"),
        (lambda: rms_norm_rope(HEADS, HEADS, TABLE, TABLE, X[0], X), r"k_weight must have shape \[4\]"),
        (lambda: rms_norm_rope(HEADS, HEADS, TABLE, TABLE, X[0], X[0].half()), "k_weight has dtype torch.float16"),
        (lambda: rms_norm_rope(HEADS, HEADS, TABLE, TABLE, X[0], X[0], -1), "eps must be 0 or more"),
        (lambda: rms_norm_rope(*[torch.zeros(1, 1, 1, 1026)] * 2, *torch.zeros(2, 1, 1026), X, X), "at most 1024"),
    ],
)
def test_bad_input(emulated, call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
