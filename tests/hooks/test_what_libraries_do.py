"""Ways of launching and of using torch that real libraries have. This file's code is a target's."""

import subprocess

import pytest
import torch
import triton
import triton.language as tl
from torch.cuda import get_device_capability, get_device_properties
from torch.utils.checkpoint import checkpoint

from fkverify.emulation.unrounded import roundings_off
from fkverify.errors import OutOfBounds
from fkverify.hooks import activity, autotuning
from fkverify.hooks.fake_device import as_on_cuda, dispatching
from fkverify.running import devices


@triton.jit
def scale(x, out, n, BY: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(x + at, at < n) * BY, at < n)


def tripled(x, *unused):
    scale[(1,)](x, out := torch.empty_like(x), x.numel(), 3)
    return out


@pytest.fixture
def aten():
    library = torch.library.Library("aten", "IMPL")
    yield library
    library._destroy()


@pytest.mark.parametrize(
    ("name", "key"), [("sigmoid", "CUDA"), ("square", "CUDA"), ("sigmoid", "AutogradCUDA")], ids=str
)
@pytest.mark.parametrize("is_earlier", [True, False])
def test_an_override_for_cuda_serves_the_target_and_not_its_reference(aten, name, key, is_earlier):
    """`square` is composite: autograd takes it apart before any dispatch mode sees it."""
    x, function = torch.ones(4), getattr(torch, name)
    usual = function(x).tolist()
    if is_earlier:
        aten.impl(name, tripled, key)
    with devices.load("cpu").active():
        if not is_earlier:
            aten.impl(name, tripled, key)
        with as_on_cuda():
            assert function(x).tolist() == [3] * 4
            with dispatching.paused():
                assert function(x).tolist() == usual
            assert eval("f(x)", {"__name__": "fkverify.checking.judge", "f": function, "x": x}).tolist() == usual
        assert function(x).tolist() == usual


def test_an_override_serves_autograd_and_is_followed_with_roundings_off(aten, emulated):
    aten.impl("sigmoid_backward", tripled, "CUDA")
    x = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    with roundings_off() as off, as_on_cuda():
        (gradient,) = torch.autograd.grad(x.sigmoid(), x, torch.ones_like(x) / 7)
    assert off.value(gradient).tolist() == [1 / 7 * 3] * 4 and not off.unfollowed


class Pointer:
    def __init__(self, tensor, offset=0):
        self.dtype, self.data_ptr = tensor.dtype, lambda: tensor.data_ptr() + 4 * offset


def test_any_object_with_an_address_is_a_pointer_and_is_checked(emulated):
    x, out = torch.arange(6.0), torch.zeros(4)
    scale[(1,)](Pointer(x, 2), Pointer(out), 4, 2)
    assert out.tolist() == [4, 6, 8, 10]
    with pytest.raises(OutOfBounds):
        scale[(1,)](Pointer(x, 3), Pointer(out), 4, 2)


def test_a_compiled_kernel_from_a_librarys_cache_keeps_its_constants(emulated):
    """Triton makes a constant of an integer that is 1, so a cache must not reuse that kernel for another."""
    x, out = torch.ones(4), torch.zeros(4)
    compiled = scale[(1,)](x, torch.zeros(4), 1, 2)
    compiled[1, 1, 1](x, out, 4, 5)
    assert out.tolist() == [2, 0, 0, 0]
    compiled.run(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None, x, out[1:], 1, 2)
    assert out.tolist() == [2, 2, 0, 0]
    with pytest.raises(TypeError, match="constants included"):
        compiled[1, 1, 1](x, out, 4)


def test_a_kernel_from_tritons_compile_runs(emulated):
    types = {"x": "*fp32", "out": "*fp32", "n": "i32", "BY": "constexpr"}
    compiled = triton.compile(triton.compiler.ASTSource(scale, types, {"BY": 7}))
    compiled[1, 1, 1](torch.ones(2), out := torch.zeros(2), 2, 7)
    assert out.tolist() == [7, 7]


class Remembering(triton.runtime.Autotuner):
    chosen = None

    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.chosen = self.chosen or min(self.configs, key=lambda config: self._bench(*args, config=config, **kwargs))
        return self.fn.run(*args, **kwargs, n=4, **self.chosen.all_kwargs())


class Delegating(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs, n=4)


@pytest.mark.parametrize("subclass", [Remembering, Delegating])
def test_a_subclass_of_the_autotuner_runs_each_configuration_and_remembers_none(emulated, subclass):
    tuner = subclass(scale, scale.arg_names, [triton.Config({"BY": 2}), triton.Config({"BY": 5})], [], None, None)
    out, results = torch.zeros(4), []
    with activity.observed() as seen:
        for number in range(2):
            with autotuning.choosing(number):
                tuner[(1,)](torch.ones(4), out)
            results.append(out[0].item())
    assert results == [2, 5] and seen.configurations == {"scale": [True, True]}
    assert not tuner.cache and not getattr(tuner, "chosen", None)


def test_a_kept_function_of_torch_cuda_answers_for_whichever_gpu_is_faked():
    with devices.load("cpu").active():
        kept = torch.cuda.get_device_capability
    with devices.load("cpu", "sm_80").active():
        assert kept() == get_device_capability() == (8, 0) and get_device_properties(0).major == 8
        listed = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        assert subprocess.run(listed, capture_output=True, text=True, check=True).stdout.split()[0] == "0"


@pytest.mark.parametrize("allowed", [True, False])
def test_torchs_product_rounds_to_tf32_where_its_flag_allows(emulated, request, allowed):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = allowed
    x = torch.full((1, 1), 1 + 3 * 2**-12)
    with as_on_cuda():
        assert (x @ torch.ones(1, 1)).item() == (1 + 2**-10 if allowed else x.item())
    with roundings_off() as off, as_on_cuda():
        assert off.value(x @ torch.ones(1, 1)).item() == x.item() and not off.unfollowed


@pytest.mark.parametrize("is_default", [True, False])
def test_torchs_draws_follow_the_generators_offset(emulated, is_default):
    generator = torch.cuda.default_generators[0] if is_default else torch.Generator("cuda")

    def draw():
        return torch.rand(3, device="cuda", generator=None if is_default else generator).tolist()

    with as_on_cuda():
        generator.manual_seed(1)
        first, state, second = draw(), generator.get_state(), draw()
        assert first != second and generator.get_offset() == 8 and state.view(torch.int64).tolist() == [1, 4]
        generator.set_offset(0)
        assert draw() == first
        generator.set_state(state)
        assert draw() == second


def test_a_checkpoint_draws_the_same_mask_again(emulated):
    x = torch.ones(64, requires_grad=True)
    with as_on_cuda():
        y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)
        y.sum().backward()
    assert torch.equal(x.grad, y)


def test_torchs_own_event_and_stream_are_the_fake_gpus(emulated):
    with torch.Stream("cuda") as side:
        assert torch.cuda.current_stream() is side
        (event := torch.Event("cuda")).record()
    assert event.query() and torch.cuda.current_stream() is not side
