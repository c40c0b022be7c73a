"""With no GPU, a wrapper's PyTorch fallback must never pass for its kernel."""

import functools

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify.analysis.auditing import observe
from fkverify.hooks import architecture
from fkverify.running import reach
from fkverify.running.storing import context


@triton.jit
def _rounds_twice(gate, up, out, count, factor):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(gate + i, i < count).to(tl.float32) * factor
    tl.store(out + i, (x * tl.sigmoid(x)).to(tl.bfloat16) * tl.load(up + i, i < count), i < count)


def kernel(gate, up):
    out = torch.empty(gate.shape, dtype=gate.dtype, device=gate.device)
    _rounds_twice[(triton.cdiv(out.numel(), 1024),)](gate.contiguous(), up.contiguous(), out, out.numel(), 1.0)
    return out


def plain(gate, up):
    return (torch.nn.functional.silu(gate.double()) * up.double()).to(gate.dtype).detach()


def behind(question):
    return lambda gate, up: kernel(gate, up) if question(gate) else plain(gate, up)


def check(target):
    return fkverify.check("swiglu", target, profile="quick", dtypes="bf16", device="cpu", shard=(0, 99))


QUESTIONS = {
    "is_cuda": lambda x: x.is_cuda,
    "is_cpu": lambda x: not x.is_cpu,
    "type": lambda x: x.device.type == "cuda",
}
never = behind(lambda x: False)  # as a flag that was set on import would


@pytest.mark.parametrize("question", QUESTIONS)
def test_check_takes_the_path_for_a_gpu(question):
    assert "budget" in {finding.kind for finding in check(behind(QUESTIONS[question])).findings}


@pytest.mark.parametrize("question", QUESTIONS)
def test_both_views_of_the_audit_take_the_path_for_a_gpu(question, monkeypatch):
    x, runs = torch.ones(1024, dtype=torch.bfloat16), []
    monkeypatch.setattr(context, "observers", [runs.append])
    with pytest.raises(AssertionError, match="`factor` typed fp64 widens it"):
        fkverify.assert_no_fp64(behind(QUESTIONS[question]), x, x, arch="sm_90")
    assert {each.view for each in runs[0].audits if each.kernel == "_rounds_twice"} == {"launch", "inductor"}


def test_the_posed_device_serves_as_a_device_and_ends_with_the_block():
    x = torch.ones(2)
    with fkverify.emulate():
        device = x.device
        assert (str(device), f"{device}", device.type, device.index) == ("cuda:0", "cuda:0", "cuda", 0)
        assert device == x.to(device).device == torch.device("cuda:0") and device != torch.device("cpu")
        assert device == triton.runtime.driver.active.get_active_torch_device()
        assert x.device in {device: None} and torch.device("cuda:0") not in {device: None}
        assert torch.ones(1, device="meta").device.type == "meta"
        with torch.cuda.device(device), torch.cuda.device(device.index):
            made = torch.ones(2, device=device)
            torch.cuda.synchronize(device)
        assert torch.cuda.get_device_capability(device) == (9, 0)
        torch.testing.assert_close(made, x)
    assert made.device == torch.device("cpu") and x.is_cpu and not x.is_cuda


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_compiled_fallback_is_no_crash_and_no_pass(question):
    run = check(torch.compile(behind(QUESTIONS[question]), backend="eager", dynamic=True))
    torch.compiler.reset()
    assert not run.ok and "crash" not in {finding.kind for finding in run.findings}


def test_beside_inputs_on_a_gpu_a_cpu_tensor_tells_the_truth():
    for on_gpu in (False, True):
        with observe.as_if_on(architecture.load("sm_90"), on_gpu):
            assert torch.ones(1).is_cpu == on_gpu


def test_a_kernel_that_was_never_launched_is_not_verified():
    words = "NOT VERIFIED.*names the kernel _rounds_twice, and never launched it"
    checked = check(never)
    others = fkverify.replay(checked, target=never, device="cpu"), fkverify.sweep("swiglu", never, device="cpu")
    for run in (checked, *others, fkverify.audit("swiglu", never, arch="sm_90", profile="quick")):
        assert run.exit_code == 2
        with pytest.raises(AssertionError, match=words):
            run.assert_ok()


def exp(x):
    return kernel(x, x) if x.is_meta else x.exp()


def test_nor_is_a_swept_function_that_never_launched_its_kernel():
    run = fkverify.sweep(f"{__name__}:exp", device="cpu")
    assert run.exit_code == 2 and "never launched it" in run.why_unverified()


def test_plain_pytorch_passes_and_says_what_was_measured():
    run = check(plain)
    assert run.ok and "PyTorch on the CPU" in next(gap.reason for gap in run.not_covered if gap.what == "GPU kernels")


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        return kernel(gate, up)


class Module(torch.nn.Module):
    def forward(self, gate, up):
        return Function.apply(gate, up)


@torch.library.custom_op("fkverify_tests::falls_back", mutates_args=())
def _custom(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return kernel(gate, up)


_tuned = triton.autotune([triton.Config({})], key=[])(triton.heuristics({})(_rounds_twice))


@pytest.mark.parametrize(
    "function",
    [
        Function.apply,
        torch.nn.Sequential(Module()),
        functools.partial(kernel),
        torch.no_grad()(kernel),
        _custom,
        lambda: _tuned,
    ],
)
def test_kernels_are_found_behind(function):
    assert reach.named_kernels(function) == ["_rounds_twice"]
