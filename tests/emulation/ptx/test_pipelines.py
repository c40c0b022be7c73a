"""Faults in the use of Hopper's and Blackwell's asynchronous units, each beside the right kernel."""

import pytest
import torch

from fkverify.emulation.unrounded import roundings_off
from fkverify.errors import Deadlock, OutOfBounds, Race, UnwrittenRead

pytestmark = pytest.mark.xdist_group("pipelines.cu")


def core_matrices(x):
    """Tiles 16 deep, as the tensor core reads them with no swizzle."""
    return x.unflatten(1, (-1, 2, 8)).unflatten(0, (-1, 8)).permute(2, 0, 3, 1, 4).contiguous()


def ring(cu, fault):
    cu.launch("ring", 1, 96, x := torch.randn(7, 64), out := torch.zeros(64), 7, fault)
    return out, x.sum(0)


def padded(cu, fault):
    cu.launch("padded", 1, 64, x := torch.randn(20), out := torch.ones(32), fault)
    return out, torch.cat([x, torch.zeros(12)])


def stores(cu, fault):
    cu.launch("stores", 1, 64, x := torch.randn(128), out := torch.zeros(128), fault)
    return out, 2 * x


def product(cu, fault):
    a, b = torch.randn(64, 32).half(), torch.randn(8, 32).half()
    cu.launch("product", 1, 128, core_matrices(a), core_matrices(b), out := torch.zeros(4, 8, 4, 2, 2), fault)
    return out.permute(0, 3, 1, 2, 4).reshape(64, 8), a.float() @ b.float().T


def exchange(cu, fault):
    cu.launch("exchange", 4, 32, x := torch.randn(2, 2, 32), out := torch.zeros(2, 2, 32), fault, cluster=(2, 1, 1))
    return out, x.flip(1)


def dependent(cu, fault):
    cu.launch("dependent", 1, 32, x := torch.randn(32), between := torch.zeros(32), 1)
    cu.launch("dependent", 1, 32, between, out := torch.zeros(32), fault, is_programmatic=True)
    return out, x + 1 + 1


def in_tensor_memory(cu, fault):
    a, b = torch.randn(128, 16).half(), torch.randn(16, 16).half()
    cu.launch("product", 1, 128, core_matrices(a), core_matrices(b), out := torch.zeros(128, 16), fault)
    return out, a.float() @ b.float().T + 1


def source(built, kernel):
    torch.manual_seed(0)
    return built("tensor_memory.cu", "sm_100a") if kernel is in_tensor_memory else built("pipelines.cu", "sm_90a")


FAULTS = [
    (ring, 1, (Race, Deadlock), "", []),
    (ring, 2, Deadlock, "lacks 32 of its 96 arrivals", ["wait for room", "wait for data", "init"]),
    (ring, 3, Race, "mbarrier.init", ["wait for data"]),
    (ring, 4, Race, "bulk copy", ["first half"]),
    (ring, 5, Deadlock, "lacks 256 bytes", ["wait for data"]),
    (ring, 6, (Race, Deadlock), "", []),
    (ring, 7, (Race, Deadlock), "", []),
    (ring, 8, Race, "bulk copy", ["consume"]),
    (ring, 9, (Race, UnwrittenRead), "", ["consume"]),
    (ring, 10, Race, "bulk copy", []),
    (ring, 11, Race, "is dropped, and it may fail", []),
    (padded, 1, Race, "", ["pad late", "read padding"]),
    (stores, 1, Race, "fence.proxy.async", ["stage", "store"]),
    (stores, 2, Race, "cp.async.bulk.wait_group", ["stage", "store"]),
    (product, 1, Race, "fence.proxy.async", ["multiply"]),
    (product, 2, Race, "wgmma", ["multiply"]),
    (product, 3, Race, "wgmma.wait_group", ["multiply"]),
    (product, 4, Race, "a register that the `wgmma`", ["multiply", "epilogue"]),
    (exchange, 1, Race, "may not have started", ["take"]),
    (exchange, 2, Race, "may have ended", ["take"]),
    (dependent, 1, Race, "griddepcontrol.wait", ["too early"]),
    (in_tensor_memory, 1, OutOfBounds, "only its own 32 lanes", ["preset"]),
    (in_tensor_memory, 2, UnwrittenRead, "column 15", ["multiply"]),
    (in_tensor_memory, 3, Race, "tcgen05.wait::st", ["preset", "multiply"]),
    (in_tensor_memory, 4, OutOfBounds, "not all allocated", ["multiply"]),
    (in_tensor_memory, 5, Deadlock, "lacks 1 of its 1 arrivals", ["wait"]),
    (in_tensor_memory, 6, Race, "", ["multiply", "fetch"]),
    (in_tensor_memory, 7, (Race, OutOfBounds), "", ["fetch"]),
    (in_tensor_memory, 8, Deadlock, "without `tcgen05.dealloc`", ["allocate"]),
]


@pytest.mark.parametrize("kernel", dict.fromkeys(row[0] for row in FAULTS))
def test_a_right_pipeline_is_right_with_its_roundings_on_and_off(built, kernel):
    torch.testing.assert_close(*kernel(source(built, kernel), 0))
    with roundings_off() as off:
        got, want = map(off.value, kernel(source(built, kernel), 0))
    assert not off.unfollowed and (got - want).abs().max() < 1e-12


@pytest.mark.parametrize(("kernel", "fault", "kind", "words", "marks"), FAULTS)
def test_a_fault_is_found_with_its_lines(built, kernel, fault, kind, words, marks):
    with pytest.raises(kind, match=words or None) as error:
        kernel(cu := source(built, kernel), fault)
    cu.assert_names(error, *marks)
