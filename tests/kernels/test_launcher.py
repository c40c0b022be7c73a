"""A launch may reuse the compiled kernel of an earlier one only if Triton would."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.hooks.launches import intercept
from fkverify.kernels import _host, _launcher, _math
from fkverify.kernels.swiglu import swiglu


def key_of(arguments):
    _launcher.with_addresses(arguments, key := [])
    return tuple(key)


def test_what_triton_tells_apart_has_another_key():
    block = torch.zeros(16, 16)
    descriptors = (
        TensorDescriptor.from_tensor(each, [8, width]) for each in (block, block.half()) for width in (8, 16)
    )
    arguments = [1, 1.0, True, 16, 17, None, block, block.half(), block[:, 1:], *descriptors]
    arguments += [*map(tl.constexpr, (1, True, 2)), _math.reciprocal, _math.times_power]
    keys = [key_of(wrapped) for each in arguments for wrapped in ((each,), ((each,),))]
    assert len(set(keys)) == len(keys)
    assert key_of((block, (block, 3))) == key_of((block.clone(), (block[4:], 3)))


@pytest.fixture
def launches(emulated, monkeypatch):
    """Launches a kernel with each of some arguments: those that Triton searched for, and those launched directly."""
    searched, relaunched = [], []

    class Kernel:
        fn = None

        def run(self, argument, **options):
            searched.append(argument)
            return SimpleNamespace(run=lambda *passed: relaunched.append(passed[9]), function=0, packed_metadata=())

    def launch(*arguments, complete=None):
        prepared = _launcher.prepared(Kernel(), (7, 1, 1), 0, {}, complete)
        for argument in arguments:
            prepared(argument) if complete else _launcher.run(Kernel(), (7, 1, 1), 0, {}, (argument,))
        return searched, relaunched

    monkeypatch.setattr(_launcher, "_compiled", _launcher.BoundedCache())
    monkeypatch.setattr(_launcher, "CompiledKernel", SimpleNamespace)
    return launch


def test_a_launch_is_searched_for_once_and_the_keys_are_bounded(launches, monkeypatch):
    monkeypatch.setattr(_launcher, "_MOST_KEYS", 2)
    assert launches(1, 2, 1, 3, 1) == ([1, 2, 3, 1], [1])


def test_a_repeated_launch_gets_its_own_addresses(launches):
    first, second = torch.zeros(2, 8)
    assert launches((first, 5), (second, 5))[1] == [(second.data_ptr(), 5)]


def test_prepared_launches_keep_their_own_fixed_arguments(launches):
    tensor = torch.zeros(8)
    for fixed in (5, 6):
        searched, relaunched = launches(tensor, tensor, complete=lambda changing, fixed=fixed: ((*changing, fixed),))
    assert searched == [(tensor, 5), (tensor, 6)]
    assert relaunched == [(tensor.data_ptr(), 5), (tensor.data_ptr(), 6)]


def test_a_prepared_launch_is_searched_for_again_for_another_kind_of_tensor(launches):
    block = torch.zeros(16)
    searched, relaunched = launches(block, block[1:], block.half(), None, block[4:], complete=tuple)
    assert len(searched) == 4 and relaunched == [block[4:].data_ptr()]


def test_a_profiler_sees_every_launch(launches, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    assert launches(1, 1) == ([1, 1], [])


def test_with_several_gpus_a_bound_call_switches_to_its_own(monkeypatch):
    current, seen = [0], []

    @contextmanager
    def switch(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(_host, "_has_one_gpu", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    call = _host.bound_to_device(0, lambda name: seen.append((name, current[-1])))
    call("at home")
    with switch(1):
        call("from another")
    assert seen == [("at home", 0), ("from another", 0)] and current == [0]


@pytest.mark.gpu
def test_a_repeated_launch_follows_its_tensors_and_can_be_intercepted():
    values, seen = torch.randn(4097, device="cuda"), []
    for gate in (values[:-1], values[:-1] * 2, values[1:], values[:-1]):
        torch.testing.assert_close(swiglu(gate, gate, backend="triton"), torch.nn.functional.silu(gate) * gate)
    with intercept(seen.append, everything=True):
        swiglu(gate, gate, backend="triton")
    assert len(seen) == 1
