"""Our kernels under torch.compile and in CUDA graphs."""

import pytest
import torch

from fkverify.kernels.cross_entropy import cross_entropy, cross_entropy_and_grad
from fkverify.kernels.swiglu import swiglu


def step(gate, up, target):
    hidden = swiglu(gate, up, 0.7, 1.3)
    loss = cross_entropy(hidden, target, softcap=30.0, label_smoothing=0.1)
    return loss, *cross_entropy_and_grad(up.detach() * 1, target, inplace=True), *cross_entropy_and_grad(up, target)


# On Hopper, "auto" gives the narrow rows' cross-entropy to Triton and the wide rows' to CuTe DSL.
each_width = pytest.mark.parametrize("width", [50, 2050])


def inputs(device, width):
    gate, up = (torch.randn(6, width, device=device, requires_grad=True) for _ in range(2))
    return gate, up, torch.randint(50, (6,), device=device)


def results(function, gate, up, target):
    outputs = function(gate, up, target)
    return *(each.detach() for each in outputs), *torch.autograd.grad(outputs[0], (gate, up))


@each_width
def test_one_graph_gives_the_eager_bits(device, width):
    torch.compiler.reset()
    arguments = inputs(device, width)
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    assert all(map(torch.equal, results(compiled, *arguments), results(step, *arguments)))


@pytest.mark.gpu
@each_width
def test_a_cuda_graph_follows_its_inputs(width):
    static, fresh = inputs("cuda", width), inputs("cuda", width)
    wanted, graph = results(step, *fresh), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(step, *static)
    for old, new in zip(static, fresh, strict=True):
        old.data.copy_(new)
    graph.replay()
    assert all(map(torch.equal, captured, wanted))


@pytest.mark.gpu
def test_the_fused_kernel_reuses_its_slots():
    logits, target = 3 * torch.randn(2100, 32770, device="cuda"), torch.randint(32770, (2100,), device="cuda")
    (wanted,) = torch.autograd.grad(cross_entropy(logits.requires_grad_(), target), logits)
    torch.testing.assert_close(cross_entropy_and_grad(logits, target, backend="triton")[1], wanted, rtol=1e-6, atol=0)
