"""Launches that a GPU would refuse, and autotuned kernels that meet such refusals."""

import contextvars

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.emulation.ir import ttir
from fkverify.emulation.triton.launch_limits import shared_memory_bound
from fkverify.errors import DeviceAssertion, LaunchRefused
from fkverify.hooks import activity, autotuning, resources
from fkverify.hooks.launches import Launch


@triton.jit
def _products(x, out, steps, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for step in range(steps):
        total += tl.dot(tl.load(x + step * SIZE * SIZE + at), tl.load(x + (step + 1) * SIZE * SIZE + at))
    tl.store(out + at, total)


@triton.jit
def _copy_by_descriptor(x, out, stride):
    rows = tl.make_tensor_descriptor(x, [2, 4], [stride, 1], [2, 4])
    tl.store(out + tl.arange(0, 8).reshape(2, 4), rows.load([0, 0]))


@triton.jit
def _copy_from_descriptor(rows, out):
    tl.store(out + tl.arange(0, 8).reshape(2, 4), rows.load([0, 0]))


@triton.jit
def _add(out, VALUE: tl.constexpr):
    tl.static_assert(VALUE != 2)
    tl.store(out, tl.load(out) + VALUE)


def operands(device="cpu"):
    return torch.ones(3, 64, 64, dtype=torch.float16, device=device), torch.zeros(64, 64, device=device), 2, 64


def tuned(**options):
    configs = [triton.Config({"VALUE": value}, num_warps=64 if value == 4 else 4) for value in (1, 2, 3, 4)]
    return triton.autotune(configs, key=[], **options)(_add)


def test_a_pipeline_too_deep_for_shared_memory_is_refused_as_triton_would(device):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the sizes are Hopper's")
    x, out, *sizes = operands(device)
    with pytest.raises(OutOfResources, match="shared memory, Required: 262144, Hardware limit: 232448"):
        _products[(1,)](x, out, *sizes, num_stages=16)
    assert not out.any()
    _products[(1,)](x, out, *sizes, num_stages=14)
    assert (out == 128).all()


def test_the_estimate_covers_what_the_compiler_allocates_and_warmup_reports_it(emulated):
    kernel = Launch(_products, (1,), operands(), {"num_stages": 3}).specialise()
    compiled = _products.warmup(*operands(), num_stages=3, grid=(1,))
    assert compiled.metadata.shared == resources.needs(kernel).shared_bytes > 0 and 16 < compiled.n_regs < 256
    assert compiled.metadata.shared < shared_memory_bound(ttir.parse(kernel.ttir()), stages=3)
    x, out, *sizes = operands()
    compiled[(1, 1, 1)](x, out, *sizes)
    assert (out == 128).all()


def test_a_kernel_that_makes_a_descriptor_needs_an_allocator_and_aligned_rows(emulated):
    x, out = torch.arange(16.0), torch.zeros(8)

    def launches():
        with pytest.raises(LaunchRefused, match="no allocator was set"):
            _copy_by_descriptor[(1,)](x, out, 4)
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        _copy_by_descriptor[(1,)](x, out, 4)
        with pytest.raises(DeviceAssertion, match=r"base must be aligned.*test_launch_limits.py:\d+"):
            _copy_by_descriptor[(1,)](x[1:], out, 4)
        with pytest.raises(DeviceAssertion, match="strides must be multiples of 16 bytes"):
            _copy_by_descriptor[(1,)](x, out, 5)

    contextvars.Context().run(launches)  # Triton keeps its allocator in the context
    assert out.tolist() == list(range(8))


def test_a_descriptor_that_was_changed_on_the_host_is_refused(emulated):
    rows = TensorDescriptor(torch.ones(16), [2, 4], [4, 1], [2, 4])
    rows.strides = [5, 1]
    with pytest.raises(LaunchRefused, match=r"`rows` has \[5, 1\]"):
        _copy_from_descriptor[(1,)](rows, torch.zeros(8))


@pytest.mark.parametrize(("number", "value", "settled"), [(0, 1, [0]), (1, 3, [1, 2]), (3, 1, [0, 3]), (6, 3, [2])])
def test_the_chosen_configuration_runs_or_the_next_that_a_gpu_takes(device, number, value, settled):
    out = torch.zeros(1, device=device)
    with activity.observed() as seen, autotuning.choosing(number) as chosen:
        tuned()[(1,)](out)
    assert out.item() == value and chosen["_add"].startswith(f"VALUE={value}, num_warps=4")
    assert seen.configurations == {"_add": [at in settled for at in range(4)]} and seen.most_configurations == 4


def test_a_process_resets_an_argument_at_its_first_launch_alone(emulated):
    out, kernel = torch.full((1,), 7.0), tuned(reset_to_zero=["out"])
    with autotuning.choosing(0, resets=True):
        kernel[(1,)](out)
        kernel[(1,)](out)
    assert out.item() == 2


def test_a_process_keeps_what_a_trial_added_unless_it_is_reset(emulated):
    out, kernel = torch.zeros(1), tuned()
    with autotuning.choosing(0, resets=True):
        kernel[(1,)](out)
        kernel[(1,)](out)
    assert out.item() == 3
