"""A launch may reuse the compiled kernel of an earlier one only if Triton would."""

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.hooks.launches import intercept
from fkverify.kernels import _launcher
from fkverify.kernels.swiglu import swiglu


def test_what_triton_tells_apart_has_another_key():
    block = torch.zeros(16, 16)
    descriptors = (
        TensorDescriptor.from_tensor(each, [8, width]) for each in (block, block.half()) for width in (8, 16)
    )
    arguments = [1, 1.0, True, 16, 17, None, block, block.half(), block[:, 1:], *descriptors]
    keys = [_launcher.key_of(wrapped) for each in arguments for wrapped in ((each,), ((each,),))]
    assert len(set(keys)) == len(keys)
    assert _launcher.key_of((block, (block, 3))) == _launcher.key_of((block.clone(), (block[4:], 3)))


def test_a_launch_is_searched_for_once_and_the_keys_are_bounded(monkeypatch):
    searched, relaunched = [], []

    class Kernel:
        def run(self, size, **options):
            searched.append(size)
            return {(7, 1, 1): relaunched.append}

    monkeypatch.setattr(_launcher, "_compiled", {})
    monkeypatch.setattr(_launcher, "_MOST_KEYS", 2)
    kernel = Kernel()
    for size in (1, 2, 1, 3, 1):
        _launcher.run(kernel, (7,), 0, (size,), {})
    assert (searched, relaunched) == ([1, 2, 3, 1], [1])


@pytest.mark.gpu
def test_a_repeated_launch_follows_its_tensors_and_can_be_intercepted():
    values, seen = torch.randn(4097, device="cuda"), []
    for gate in (values[:-1], values[:-1] * 2, values[1:], values[:-1]):
        torch.testing.assert_close(swiglu(gate, gate, backend="triton"), torch.nn.functional.silu(gate) * gate)
    with intercept(seen.append, everything=True):
        swiglu(gate, gate, backend="triton")
    assert len(seen) == 1
