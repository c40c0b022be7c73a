"""CuTe DSL, in each of the ways that it is compiled and called."""

import re

import pytest
import torch

import fkverify
from fkverify.emulation.unrounded import roundings_off
from fkverify.errors import EmulationUnsupported, OutOfBounds
from fkverify.hooks import activity

cutlass = pytest.importorskip("cutlass")
cute, driver = pytest.importorskip("cutlass.cute"), pytest.importorskip("cuda.bindings.driver")
pytestmark = pytest.mark.xdist_group("cute_scaling")


@pytest.fixture(scope="module")
def module(program):
    return program("cute_scaling")


def arguments(x, y):
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    return cute.runtime.from_dlpack(x), cute.runtime.from_dlpack(y), len(x), stream


WAYS = {
    "directly": lambda module, x, y: module.launch(*arguments(x, y)),
    "compiled": lambda module, x, y: cute.compile(module.launch, *arguments(x, y))(*arguments(x, y)),
    "executor": lambda module, x, y: cute.compile(module.launch, *arguments(x, y)).to(0)(*arguments(x, y)),
    "ffi": lambda module, x, y: module.compiled_for_ffi()(x, y, threads=len(x)),
    "bare ffi": lambda module, x, y: module.compiled_for_ffi().__tvm_ffi_object__()(x, y, len(x)),
    "compiled at import": lambda module, x, y: module.compiled_at_import(x, y, len(x)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_kernel_runs_and_is_followed_unrounded(module, emulated, kernels, way):
    x, y = torch.randn(8), torch.empty(8)
    with activity.observed() as seen, roundings_off() as off:
        WAYS[way](module, x / 3, y)
        exact = off.value(y)
    assert seen.launches == 1 and not off.unfollowed
    torch.testing.assert_close(exact, x.double() / 3 * 2, rtol=1e-12, atol=0)
    assert kernels[0].name == "double" and set(kernels[0].tensors) == {"x", "y"}


def test_a_fault_comes_out_as_itself_with_its_line(module, emulated):
    with pytest.raises(OutOfBounds, match=r"cute_scaling\.py:9"):
        module.compiled_at_import(torch.ones(8), torch.ones(8), 9)
    with pytest.raises(OutOfBounds, match=r"cute_scaling\.py:9"):
        module.launch(*arguments(torch.ones(8), torch.ones(7)))


def test_one_function_is_compiled_for_each_emulated_gpu(module, monkeypatch):
    from fkverify.emulation.ptx import launcher

    targets = []
    monkeypatch.setattr(launcher, "run", lambda launch, gpu: targets.extend(re.findall(r"\.target (\w+)", launch.ptx)))
    for arch in ("sm_80", "sm_90", "sm_80"):
        with fkverify.emulate(arch):
            module.compiled_at_import(torch.ones(8), torch.ones(8), 8)
    assert targets == ["sm_80", "sm_90a", "sm_80"]


def test_an_exported_function_runs_only_if_it_was_compiled_in_emulation(module, tmp_path):
    module.compiled_at_import.export_to_c(str(tmp_path / "real.o"), "doubling")
    with fkverify.emulate():
        module.compiled_for_ffi().export_to_c(str(tmp_path / "emulated.o"), "doubling")
        loaded = cute.runtime.load_module(str(tmp_path / "emulated.o"), enable_tvm_ffi=True)["doubling"]
        loaded(torch.ones(4), y := torch.empty(4), 4)
        with pytest.raises(OutOfBounds, match="`x`"):
            loaded(torch.ones(4), y, 5)
        with pytest.raises(EmulationUnsupported, match="compiled for a real GPU"):
            cute.runtime.load_module(str(tmp_path / "real.o"), enable_tvm_ffi=True)["doubling"]
    assert y.tolist() == [2] * 4


def test_the_gpu_is_described_and_what_is_missing_is_named(emulated):
    from cutlass.utils import HardwareInfo

    assert HardwareInfo().get_device_multiprocessor_count() == 132
    assert HardwareInfo().get_max_active_clusters(2) == 66
    status, stream = driver.cuStreamCreate(0)
    assert status == driver.CUresult.CUDA_SUCCESS and isinstance(stream, driver.CUstream)
    with pytest.raises(EmulationUnsupported, match="lacks `cuGraphCreate`"):
        driver.cuGraphCreate(0)


def test_the_dsl_can_describe_the_device():
    with fkverify.emulate():
        info = cutlass.base_dsl.runtime.cuda.get_device_info()
        assert info.device_name.rstrip(b"\0").decode() in torch.cuda.get_device_name() and info.memory_gb > 1


def test_afterwards_the_dsl_and_the_bindings_are_as_before():
    def state():
        dsl = cutlass.base_dsl
        return driver.cuInit, dsl.compiler.Compiler.compile, dsl.dsl.BaseDSL._func, torch.Tensor.data_ptr

    before = state()
    with fkverify.emulate():
        assert not set(state()) & set(before)
    assert state() == before
