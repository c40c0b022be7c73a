import pytest
import torch

import fkverify
from fkverify.kernels import _host
from fkverify.kernels.swiglu import SwiGLU, _matrix, swiglu


def exact(gate, up):
    return torch.nn.functional.silu(gate.double()) * up.double()


def test_the_same_tensor_twice(device):
    for inplace in (False, True):
        h = torch.ones(1, device=device, requires_grad=True)
        swiglu(h, h, inplace_backward=inplace).backward()
        assert (h.item(), h.grad.item()) == (1, pytest.approx(1.658729, abs=1e-6))


def test_no_step_leaves_the_range(device):
    big = torch.full((1,), 300.0, dtype=torch.float16, device=device)
    assert swiglu(big, big, down_multiplier=0.01).item() == 900
    gate, up = torch.tensor([[-120.0, 1e30, 1e-44], [1e30, 1e30, 1e38]], device=device)
    fkverify.assert_ulp(swiglu(gate, up, 1.0, 2.0**-80), exact(gate, up) * 2.0**-80, 8)
    fkverify.assert_ulp(swiglu(gate, up), exact(gate, up), 8)


def test_a_row_past_element_2_to_the_31(device):
    gate = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=device).as_strided((3, 8), (2**30, 1)).normal_()
    fkverify.assert_ulp(swiglu(gate, gate), exact(gate, gate), 0.51)


@pytest.mark.parametrize("multiplier", [2.0**-126, 0.7, -3.0, 2.0**127])
def test_factors_of_every_size(device, multiplier):
    powers = 1.3 * torch.exp2(torch.arange(-149.0, 128, 3, dtype=torch.float64))
    gates = torch.cat([powers[::5], -torch.arange(0.0, 400, 3.7)])  # across each point where a power of four moves
    gate, up = (each.float().to(device) for each in torch.meshgrid(gates, powers, indexing="ij"))
    fkverify.assert_ulp(swiglu(gate, up, down_multiplier=multiplier), exact(gate, up) * multiplier, 8)


def test_more_rows_than_a_grid_is_tall(device, monkeypatch):
    monkeypatch.setattr(_matrix, "_TALLEST_GRID", 3)
    gate, up = torch.randn(7, 1200, device=device).chunk(2, -1)
    assert _matrix.as_matrices((gate, up)).grid(1, 512) == (2, 3, 3)
    fkverify.assert_ulp(swiglu(gate, up), exact(gate, up), 8)


def test_strided_rows_are_not_copied(device, monkeypatch):
    gate, up = torch.randn(2, 5, 64, device=device).chunk(2, -1)
    monkeypatch.setattr(torch.Tensor, "contiguous", None)
    out = SwiGLU()(gate, up)
    monkeypatch.undo()
    assert torch.equal(out, swiglu(gate.contiguous(), up.contiguous()))


@pytest.mark.parametrize("view", [lambda x: x.chunk(2, -1), lambda x: (x[0], x[1]), lambda x: (x[0].mT, x[1].mT)])
def test_inplace_backward_reuses_the_inputs(device, view):
    fused = torch.randn(2, 3, 6, 16, device=device, requires_grad=True)
    inputs = view(fused * 1)
    wanted = torch.autograd.grad(swiglu(*inputs).sum(), inputs)
    out = swiglu(*inputs, inplace_backward=True).sum()
    gradients = torch.autograd.grad(out, inputs, retain_graph=True)
    for gradient, source, right in zip(gradients, inputs, wanted, strict=True):
        assert gradient.data_ptr() == source.data_ptr() and torch.equal(gradient, right)
    with pytest.raises(RuntimeError, match="modified"):
        out.backward()


def test_inplace_backward_cannot_corrupt_another_node_silently(device):
    gate = torch.randn(8, device=device, requires_grad=True).exp()  # exp saves its result
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        swiglu(gate, torch.ones_like(gate), inplace_backward=True).sum().backward()


def test_overlapping_tensors_are_not_overwritten():
    x, other = torch.zeros(4, 8), torch.zeros(4, 4)
    assert _host.can_overwrite((x[:, :4], x[:, 4:]), other)
    assert not _host.can_overwrite((x[:, :4], x[:, 3:7]), other)
    assert not _host.can_overwrite((x[:1, :4].expand(4, 4), x[:, 4:]), other)
    assert not _host.can_overwrite((x[:, :4], other), other)


def test_a_second_derivative_is_refused(device):
    gate = torch.randn(8, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(swiglu(gate, gate).sum(), gate, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: {"up": x[:1]}, ValueError, r"\[2, 2\] but up has \[1, 2\]"),
        (lambda x: {"up": x.half()}, TypeError, "dtype"),
        (lambda x: {"gate": x.double(), "up": x.double()}, TypeError, "float64"),
        (lambda x: {"up": x.to("meta")}, ValueError, "is on meta"),
        (lambda x: {"up": 2.0}, TypeError, "must be a tensor"),
        (lambda x: {"gate_multiplier": float("nan")}, ValueError, "gate_multiplier must be finite"),
        (lambda x: {"down_multiplier": x[0, 0]}, TypeError, "Python number"),
        (lambda x: {"backend": "cuda"}, ValueError, "backend"),
    ],
)
def test_bad_arguments(device, change, error, words):
    x = torch.ones(2, 2, device=device)
    with pytest.raises(error, match=words):
        swiglu(**{"gate": x, "up": x, **change(x)})


def test_cpu_tensors_are_refused_outside_emulation():
    with pytest.raises(ValueError, match=r"fkverify\.emulate"):
        swiglu(torch.ones(2), torch.ones(2))


def test_a_plan_serves_only_its_own_layout_and_takes_new_multipliers(device):
    values = torch.randn(6, 6, device=device)
    for gate in (values, values.T, values[:, :3], values[:3], values.half()):
        for multiplier in (1.0, 2.0):
            wanted = torch.nn.functional.silu(gate.float() * multiplier) * gate
            torch.testing.assert_close(swiglu(gate, gate, multiplier), wanted.to(gate.dtype))
