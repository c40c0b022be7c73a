"""Races, deadlocks and memory faults in CUDA C++, each beside the right kernel that it was made from."""

import pytest
import torch

from fkverify.emulation.ptx import launch_run, launcher
from fkverify.emulation.unrounded import roundings_off
from fkverify.errors import (
    Deadlock,
    DeviceAssertion,
    EmulationUnsupported,
    LaunchRefused,
    OutOfBounds,
    Race,
    UnwrittenRead,
)

pytestmark = pytest.mark.xdist_group("threads.cu")


@pytest.fixture
def cu(built):
    torch.manual_seed(0)
    return built("threads.cu", "sm_80")


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def tree_sum(cu, fault):
    cu.launch("tree_sum", 3, 128, x := torch.randn(3, 128), out := torch.zeros(3), fault)
    return out, x.sum(1)


def tiles(cu, fault):
    cu.launch("tiles", 1, 64, x := torch.randn(4, 64), out := torch.zeros(64), fault)
    return out, x.sum(0).flip(0)


def warp_sum(cu, fault):
    cu.launch("warp_sum", 1, 32, x := torch.randn(32), out := torch.zeros(()), fault)
    return out, x.sum()


def split_k(cu, fault):
    cu.launch("split_k", 5, 64, x := torch.randn(5, 64), torch.zeros(5, 64), ints(1), out := torch.zeros(64), fault)
    return out, 2 * x.sum(0)


def chain(cu, fault):
    cu.launch("chain", 6, 64, ints(7), totals := ints(7, 64), fault)
    return totals[:, 9], torch.arange(6, -1, -1).int()


def locked(cu, fault):
    cu.launch("locked", 3, 40, ints(1), total := ints(), fault)
    return total, torch.tensor(120).int()


def in_place(cu, fault):
    before = torch.randn(64)
    cu.launch("in_place", 2, 32, x := before.clone(), total := torch.zeros(1), fault)
    return torch.cat([x, total]), torch.cat([before + 1, before.sum()[None]])


def pipeline(cu, fault):
    cu.launch("pipeline", 1, 64, x := torch.randn(5, 64, 4), out := torch.zeros(64), 5, fault)
    return out, x[:, torch.arange(64) ^ 33, 3].sum(0)


FAULTS = [
    (tree_sum, 1, UnwrittenRead | Race, "", ["halve"]),
    (tree_sum, 2, Race, "need not move in step", ["read a neighbour", "add a neighbour"]),
    (tree_sum, 3, Race, "need not move in step", ["read a neighbour", "add a neighbour"]),
    (tree_sum, 4, Deadlock | Race | UnwrittenRead, "", []),
    (tree_sum, 5, UnwrittenRead, "of the shared variable `part`", ["halve"]),
    (tiles, 1, Race, "no barrier orders them", ["refill", "use"]),
    (tiles, 2, OutOfBounds, "store at byte 256 of the shared variable `tile`, which has 256", ["refill"]),
    (warp_sum, 1, UnwrittenRead, "takes no part", ["shuffle"]),
    (warp_sum, 2, Deadlock, "20 threads wait for the other lanes", ["shuffle", "after the shuffle"]),
    *((split_k, fault, Race, "nothing orders the two blocks", ["partial", "gather"]) for fault in (1, 2, 3)),
    (chain, 1, Deadlock, "spin", ["spin"]),
    (chain, 2, Race, "nothing orders the two blocks", ["take over", "hand on"]),
    (locked, 1, Race, "", ["critical"]),
    (in_place, 1, Race, "nothing orders the two blocks", ["load", "store"]),
    (in_place, 2, Race, "nothing orders the two blocks", ["store"]),
    (in_place, 3, Race, "atomic update", ["clear", "accumulate"]),
    (pipeline, 1, Race, "`cp.async.wait_group`", ["copy"]),
    (pipeline, 3, Race, "`cp.async.wait_group` and then a barrier", ["copy", "consume"]),
]


@pytest.mark.parametrize("kernel", dict.fromkeys(row[0] for row in FAULTS))
def test_a_right_kernel_is_right_in_any_order(cu, kernel):
    for _ in range(4):
        torch.testing.assert_close(*kernel(cu, 0))


@pytest.mark.parametrize(("kernel", "fault", "kind", "words", "marks"), FAULTS)
def test_a_fault_is_found_with_its_lines(cu, kernel, fault, kind, words, marks):
    with pytest.raises(getattr(kind, "__args__", kind), match=words or None) as error:
        kernel(cu, fault)
    cu.assert_names(error, *marks)


def test_the_same_bits_and_discarded_values_are_no_fault(cu):
    cu.launch("harmless", 1, 64, x := torch.randn(64), out := torch.zeros(20), 20)
    assert torch.equal(out, x[0] + x[:20])


def test_lanes_meet_in_groups_and_at_different_barriers(cu):
    cu.launch("halves", 1, 32, x := torch.arange(32).int() * 100, out := ints(96))
    assert out[64:].tolist() == [x[t ^ 15] + (120 + 6 if t < 16 else 376 + 5) for t in range(32)]


def test_a_decoupled_look_back_is_right(cu):
    cu.launch("look_back", 50, 1, x := torch.arange(50).int(), torch.zeros(50, dtype=torch.int64), out := ints(50))
    assert torch.equal(out, x.cumsum(0).int())


def test_blocks_that_wait_for_more_than_the_gpu_holds_are_a_deadlock(cu):
    with pytest.raises(Deadlock, match="no room to start another block"):
        cu.launch("chain", 109, 64, ints(110), ints(110, 64), 0, dynamic_shared=100_000, most_dynamic_shared=100_000)


def test_a_cooperative_launch_has_a_barrier_for_its_grid(cu):
    cu.launch("whole_grid", 4, 64, x := ints(512), is_cooperative=True)
    assert x[256:].tolist() == list(range(255, -1, -1))
    with pytest.raises(DeviceAssertion, match="trap"):
        cu.launch("whole_grid", 4, 64, x)


def test_the_order_of_atomic_sums_varies(cu):
    x, sums = torch.randn(64 * 32), set()
    for _ in range(6):
        cu.launch("in_place", 64, 32, x.clone(), total := torch.zeros(1), 0)
        sums.add(float(total))
    assert len(sums) > 1


def test_calls_and_local_constant_and_global_variables(cu):
    launcher.variable(cu.ptx, "calls").view(torch.int32).fill_(5)
    x = torch.tensor([1, 2, 3, 4, 3], dtype=torch.int32)
    cu.launch("memories", 1, 2, x, out := ints(2), 4)
    assert out.tolist() == [5 - 4321, 5 - 1432]
    with pytest.raises(UnwrittenRead, match="local memory"):
        cu.launch("memories", 1, 2, x, out, 3)


@pytest.mark.parametrize(
    ("offset", "words"),
    [(4, r"load at offset 32 of `argument 0`, a tensor of shape \[32\]"), (-8, "offset -2 of"), (2, "misaligned load")],
)
def test_a_stray_access_is_named(cu, offset, words):
    with pytest.raises(OutOfBounds, match=words) as error:
        cu.launch("copy", 1, 32, torch.zeros(32), torch.zeros(32), offset)
    cu.assert_names(error, "stray")


def test_an_access_that_strays_into_another_tensor_is_still_stray(cu):
    both = torch.zeros(64).untyped_storage()
    x, other = (torch.empty(0).set_(both[at : at + 128]) for at in (0, 128))
    with pytest.raises(OutOfBounds):
        cu.launch("copy", 1, 32, x, torch.zeros(32), 128, tensors={"other": other})


def test_tensors_are_found_through_a_table_of_pointers(cu):
    x, out = torch.randn(32), torch.zeros(32)
    cu.launch("through_table", 1, 32, torch.tensor([x.data_ptr(), out.data_ptr()]))
    assert torch.equal(out, x)


def test_printf_and_assert(cu, capsys):
    cu.launch("talks", 1, 2, 1, 2.5)
    assert capsys.readouterr().out == "-1:  2.50 text 1099511627776%\n0:  2.50 text 1099511627776%\n"
    with pytest.raises(DeviceAssertion, match="n < 5") as error:
        cu.launch("talks", 1, 2, 7, 2.5)
    cu.assert_names(error, "assertion")


def test_a_kernel_that_never_ends_is_stopped(cu, monkeypatch):
    monkeypatch.setattr(launch_run, "MOST_STEPS", 1000)
    with pytest.raises(EmulationUnsupported, match="may never end") as error:
        cu.launch("for_ever", 1, 1, ints(1), 2)
    cu.assert_names(error, "endless")


@pytest.mark.parametrize(
    ("grid", "block", "options", "words"),
    [
        (0, 32, {}, "the grid"),
        ((1, 65536), 32, {}, "the grid"),
        (1, (32, 33), {}, "1024 threads"),
        (1, 96, {}, "launch bounds"),
        (1, 32, {"dynamic_shared": 50_000}, "MaxDynamicSharedMemorySize"),
        (1, 32, {"dynamic_shared": 200_000, "most_dynamic_shared": 200_000}, "sm_80 has 166912"),
        (2, 32, {"cluster": (2, 1, 1)}, "no cluster"),
        (9999, 32, {"is_cooperative": True}, "do not fit"),
    ],
)
def test_what_a_gpu_would_refuse_is_refused(cu, grid, block, options, words):
    with pytest.raises(LaunchRefused, match=words):
        cu.launch("bounded", grid, block, **options)


@pytest.mark.parametrize("way", [0, 1, 2])
def test_the_usual_atomic_maxima_are_right_with_their_roundings_on_and_off(cu, way):
    x = 1 + torch.rand(8, 32, generator=torch.Generator().manual_seed(0)) / 100
    name = "largest_by_retrying" if way else "largest"
    cu.launch(name, 8, 32, x, out := torch.zeros(32), way)
    assert torch.equal(out, (x * 1.1).amax(0))
    with roundings_off() as off:
        cu.launch(name, 8, 32, x, out := torch.zeros(32), way)
        assert (off.value(out) - off.value((x * 1.1).amax(0))).abs().max() < 2e-7


def test_a_volatile_load_and_store_are_no_atomic_update(cu):
    with pytest.raises(Race, match="one may be lost") as error:
        cu.launch("largest", 2, 32, torch.rand(64), torch.zeros(32), 3)
    cu.assert_names(error, "write back")


def test_another_blocks_result_may_not_be_read_through_the_cache_for_constant_data(cu):
    cu.launch("relay", 3, 1, sums := torch.zeros(4), torch.zeros(1, dtype=torch.int32), 0)
    assert sums.tolist() == [0, 1, 2, 3]
    with pytest.raises(Race, match="__ldg") as error:
        cu.launch("relay", 3, 1, torch.zeros(4), torch.zeros(1, dtype=torch.int32), 1)
    cu.assert_names(error, "take the baton", "pass the baton")
