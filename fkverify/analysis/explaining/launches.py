"""Explains the kernels of a program that knows nothing of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fkverify.analysis.explaining import account
from fkverify.analysis.explaining.account import Account
from fkverify.emulation.core import launches
from fkverify.emulation.unrounded.torch_ops import is_float_tensor
from fkverify.errors import CannotVerify, KernelFault
from fkverify.hooks import following
from fkverify.hooks.tensors import put_back

_MOST_ELEMENTS = 1 << 26  # on the tape: the program needs its memory too


def _bytes(tensor: Tensor) -> Tensor:
    """The bytes of each element, along a last axis."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)[..., None].view(torch.uint8)


def _of_launch(kernel: launches.Kernel, run: Callable[[], None]) -> Account:
    """The account of one launch. Its results are the elements that it changes, by the names of its arguments."""
    if kernel.follows_pointers:
        return Account(notes=["it follows pointers from a table, so what it writes could not be put back"])
    tensors = kernel.tensors
    with following.unwatched():
        before = {name: _bytes(tensor) for name, tensor in tensors.items() if is_float_tensor(tensor)}
    changed: dict[str, Tensor] = {}

    def call() -> dict[str, Tensor]:
        run()
        with following.unwatched():
            for name in before.keys() - changed.keys():
                changed[name] = (_bytes(tensors[name]) != before[name]).any(-1)
            masks = {name: None if changed[name].all() else changed[name] for name in before if changed[name].any()}
        return {name: tensors[name] if mask is None else tensors[name].detach()[mask] for name, mask in masks.items()}

    def prepare() -> Callable[[], dict[str, Tensor]]:
        earlier_run.close()
        earlier_run.enter_context(put_back(tensors.values()))
        return call

    try:
        # The launch itself will raise its faults again.
        with contextlib.ExitStack() as earlier_run, launches.noting_faults(lambda error: None):
            return account.of(prepare, most_elements=_MOST_ELEMENTS)
    except (CannotVerify, KernelFault) as error:
        return Account(notes=[str(error)])


@contextlib.contextmanager
def watching() -> Iterator[dict[str, Account]]:
    """Inside `emulate`. Gives an account of each kernel's first launch, by the kernel's name, if it stores floats."""
    accounts, seen = dict[str, Account](), set()

    def preview(kernel: launches.Kernel, run: Callable[[], None]) -> None:
        if (name := kernel.name) not in seen:
            seen.add(name)
            if (found := _of_launch(kernel, run)).errors or found.notes:
                accounts[name] = found

    with launches.previewed(preview):
        yield accounts
