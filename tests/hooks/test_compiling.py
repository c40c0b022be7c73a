"""`torch.compile` in emulation runs the Triton kernels that Inductor writes."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from fkverify.emulation.core import launches
from fkverify.errors import DeviceAssertion
from fkverify.hooks import activity, autotuning
from fkverify.running import devices

pytestmark = pytest.mark.xdist_group("inductor")


@triton.autotune([triton.Config({"STEP": step}) for step in (1, 2)], key=[])
@triton.jit
def _shift(x, out, n, one, absent, scale, BLOCK: tl.constexpr, STEP: tl.constexpr):
    at = tl.arange(0, BLOCK) * one
    tl.store(out + at, tl.load(x + at, mask=at < n) * scale + STEP, mask=at < n)


def shift(x):
    out = torch.empty_like(x)
    _shift[(1,)](x, out, len(x), 1, None, 0.5, BLOCK=4)
    return out


def test_a_compiled_function_may_name_cuda_and_is_compiled_once(emulated):
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    def shifted(x):
        return x.to("cuda").cuda() + torch.ones(2, device="cuda") + torch.zeros(2, device=x.device) + x.new_ones(2)

    assert [shifted(torch.ones(2)).tolist() for _ in range(2)] == [[3, 3]] * 2 and len(graphs) == 1


def test_a_compiled_function_may_ask_about_the_gpu():
    @torch.compile(backend="eager", fullgraph=True)
    def asking(x):
        torch.cuda.synchronize()
        count = torch.cuda.get_device_properties(x.device).multi_processor_count
        return (
            x + count,
            torch.cuda.get_device_capability(),
            torch.cuda.current_device(),
            torch.cuda.is_bf16_supported(),
        )

    with devices.load("cpu", "sm_80").active():
        assert asking(torch.zeros(())) == (108, (8, 0), 0, True)


def test_inductors_kernels_run_forward_and_backward_and_keep_their_assertions(emulated):
    names, x = [], torch.linspace(-1, 1, 8, device="cuda", requires_grad=True)

    def function(x, index):
        return (x[index].exp() if x.is_cuda and torch.cuda.is_available() else x).sum()

    compiled, index = torch.compile(function), torch.tensor([1, 1, 5])
    with launches.observed(lambda kernel, memory: names.append(kernel.name)):
        ours = torch.autograd.grad(compiled(x, index), x)
    torch.testing.assert_close(ours, torch.autograd.grad(function(x, index), x))
    assert len(names) > 1 and all(name.startswith("triton_") for name in names)
    with pytest.raises(DeviceAssertion, match="index out of bounds"):
        compiled(x, index + 3)


def test_a_users_kernel_in_a_graph_takes_the_chosen_configuration(emulated):
    with activity.observed() as seen, autotuning.choosing(1):
        assert torch.compile(shift, fullgraph=True)(torch.ones(3)).tolist() == [2.5] * 3
    assert seen.configurations == {"_shift": [False, True]}


def test_a_0_d_tensor_is_a_pointer_and_a_float_that_varies_is_a_number(emulated):
    @torch.compile(fullgraph=True, dynamic=True)
    def scaled(x, scale):
        out = torch.empty_like(x)
        _shift[(1,)](x, out, 1, 1, None, 0.5, BLOCK=4)
        return out * scale

    assert [scaled(torch.tensor(2.0), scale).item() for scale in (3.0, 0.25)] == [6, 0.5]


def test_code_that_was_compiled_on_one_side_of_the_block_does_not_run_on_the_other():
    compiled = torch.compile(lambda x: x + (1 if x.is_cuda else 2), backend="eager")
    before = compiled(torch.zeros(()))
    with devices.load("cpu").active():
        inside = compiled(torch.zeros(()))
    assert [before, inside, compiled(torch.zeros(()))] == [2, 1, 2]


FUSED = {
    "swiglu": lambda x, weight: F.silu(x) * weight,
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight),
    "softmax": lambda x, weight: (x * weight).softmax(-1),
    "cross_entropy": lambda x, weight: F.cross_entropy(x * weight, torch.arange(64, device=x.device), reduction="none"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSED)
def test_a_compiled_function_gives_the_gpus_bits(name):
    def results(where):
        with devices.load(where).active():
            torch.manual_seed(0)
            inputs = [torch.randn(shape).bfloat16().cuda().requires_grad_() for shape in ((64, 512), (512,))]
            out = torch.compile(FUSED[name])(*inputs)
            gradients = torch.autograd.grad(out, inputs, torch.randn(out.shape).bfloat16().cuda())
            return torch.cat([tensor.detach().cpu().flatten() for tensor in (out, *gradients)])

    # Another order of an fp32 sum seldom moves a bf16 result. One more rounding to bf16 would move a quarter of them.
    equal = results("cpu") == results("cuda")
    print(f"{name}: {equal.sum()} of {equal.numel()} are equal")
    assert equal.float().mean() > 0.99
