"""The stand-in for CUDA's runtime, as host code in C++ sees it."""

from pathlib import Path

import pytest
import torch

import fkverify
from fkverify.emulation.core import launches
from fkverify.emulation.unrounded import roundings_off
from fkverify.errors import EmulationUnsupported, LaunchRefused, OutOfBounds
from fkverify.hooks import activity

cpp = pytest.importorskip("tvm_ffi.cpp")
pytestmark = pytest.mark.xdist_group("runtime_calls")
SOURCE = Path(__file__).with_name("sources") / "runtime_calls.cu"


@pytest.fixture(scope="module")
def library():
    with fkverify.emulate():
        return cpp.load("runtime_calls", cuda_files=[str(SOURCE)])


def test_constants_scratch_memory_and_copies_reach_a_result(library, emulated, kernels):
    x, before = torch.randn(50), library.launches_so_far()
    with activity.observed() as seen:
        y = library.scaled(x, 3.0, 40)
    assert torch.equal(y, torch.cat([x[:40] * 3, torch.zeros(10)]))
    assert seen.launches == 1 and library.launches_so_far() == before + 1
    assert [kernel.name for kernel in kernels] == ["scale"] and "x" in kernels[0].tensors


def test_unrounded_values_follow_a_memset_and_a_copy(library, emulated):
    x = torch.randn(32)
    with roundings_off() as off:
        y = library.scaled(x, 3.0, 32)
        exact = off.value(y)
        library.clear(y, 8)
        cleared = off.value(y)
    assert not off.unfollowed and not torch.equal(exact, (x * 3).double())
    torch.testing.assert_close(exact, x.double() * 3, rtol=1e-12, atol=0)
    assert torch.equal(cleared, torch.cat([torch.zeros(2), exact[2:]]))


def test_a_fault_comes_out_as_itself_and_the_host_code_is_not_told(library, emulated):
    """It would end the process."""
    with pytest.raises(OutOfBounds, match=r"`x`.*runtime_calls\.cu:18"):
        library.scaled(torch.randn(32), 1.0, 33)
    assert torch.equal(library.scaled(torch.ones(32), 2.0, 32), torch.full([32], 2.0))


def test_any_exception_passes_through_the_host_code(library, emulated):
    def interrupt(kernel, memory):
        raise KeyboardInterrupt

    with launches.observed(interrupt), pytest.raises(KeyboardInterrupt):
        library.scaled(torch.ones(32), 1.0, 32)


def test_a_memset_past_its_tensor_is_a_fault(library, emulated):
    library.clear(x := torch.ones(4), 12)
    assert x.tolist() == [0, 0, 0, 1]
    with pytest.raises(OutOfBounds, match="a memset of 20 bytes runs 4 bytes past the end of `x`"):
        library.clear(x, 20)


def test_a_refused_launch_raises_unless_the_program_handles_it(library, emulated):
    out = torch.zeros(2)
    with pytest.raises(LaunchRefused):
        library.in_a_block_of(out, 2048, False)
    assert not out.any()
    assert library.in_a_block_of(out, 2048, True) and out[0] == 900


def test_a_launch_keeps_its_cluster(library, emulated):
    library.in_clusters(out := torch.zeros(2), 2)
    assert out.tolist() == [900, 2]


def test_a_cooperative_launch_may_fill_the_gpu(library, emulated):
    assert library.filling_the_gpu(out := torch.zeros(1)) == 132
    assert out.item() == 2 * 132


def test_the_driver_encodes_a_tensor_map_or_says_why_not(library, emulated):
    library.encode_tensor_map(torch.zeros(4, 8), 32)
    with pytest.raises(LaunchRefused, match="cuTensorMapEncodeTiled"):
        library.encode_tensor_map(torch.zeros(4, 9), 36)


def test_what_is_missing_is_named_and_counts_even_if_it_is_caught(library, emulated):
    lacking = pytest.raises(EmulationUnsupported, match="emulation lacks `cudaGraphCreate`")
    with lacking, launches.unswallowed(), pytest.raises(EmulationUnsupported):
        library.make_a_graph()


def test_a_call_outside_emulation_says_so(library):
    with pytest.raises(EmulationUnsupported, match=r"fkverify\.emulate"):
        library.in_clusters(torch.zeros(2), 1)
