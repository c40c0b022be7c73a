"""Explains one call of a function or a module."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fkverify.analysis.explaining import account
from fkverify.analysis.explaining.account import Account
from fkverify.declaring.arguments import named_tensors, returned_tensors, signature_of
from fkverify.emulation.core import launches
from fkverify.errors import CannotVerify
from fkverify.hooks import fake_device, following, trees
from fkverify.running import devices

_SEED = 0x5EED0FD0  # of the gradients that are sent back. From a common seed, they would be the example's own values.


def _named_arguments(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    if (signature := signature_of(kernel)) is None:
        return named_tensors({f"arg{at}": value for at, value in enumerate(args)} | dict(kwargs))
    try:
        return named_tensors(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise CannotVerify(f"the kernel cannot be called with these arguments: {error}") from None


def _copied(value: Any, storages: dict[torch.UntypedStorage, torch.UntypedStorage]) -> Any:
    """The value with copies of its tensors, on the CPU and with the same strides.

    Tensors that share memory still do.
    """
    if isinstance(value, Tensor):
        storage = value.untyped_storage()
        if storage not in storages:
            storages[storage] = torch.UntypedStorage(storage.nbytes()).copy_(storage)
        tensor = torch.empty(0, dtype=value.dtype)
        tensor.set_(storages[storage], value.storage_offset(), value.shape, value.stride())
        return tensor.requires_grad_(value.requires_grad)
    leaves, structure = trees.flattened(value)
    if not structure.is_leaf():
        return trees.rebuilt([_copied(leaf, storages) for _, leaf in leaves], structure)
    if callable(value) or not named_tensors(getattr(value, "__dict__", {})):
        return value
    holder = copy.copy(value)  # such as a dataclass, or a cache of keys and values
    vars(holder).update(_copied(vars(value), storages))
    return holder


def upstream(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Gradients to send into the outputs. They are inputs, so their own rounding is no error."""
    generator = torch.Generator().manual_seed(_SEED)
    with following.unwatched():
        return [torch.randn(x.shape, generator=generator, dtype=torch.float32).to(x.dtype) for x in outputs]


def _call(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], before: Mapping[str, Tensor]) -> dict[str, Any]:
    """The outputs and gradients of one call, by name. `before` has the example's own tensors."""
    inputs = _named_arguments(kernel, args, kwargs)
    with launches.unswallowed(), torch.enable_grad():
        with fake_device.as_on_cuda():
            returned = kernel(*args, **kwargs)
        outputs = returned_tensors(returned)
        results: dict[str, Any] = {name: output.detach().clone() for name, output in outputs.items()}
        if not outputs:  # it works in place
            return {name: x for name, x in inputs.items() if not torch.equal(x.double(), before[name].cpu().double())}
        parameters = dict(kernel.named_parameters()) if isinstance(kernel, torch.nn.Module) else {}
        leaves = {name: x for name, x in (inputs | parameters).items() if x.requires_grad}
        sent = [output for output in outputs.values() if output.requires_grad]
        if leaves and sent:
            gradients_sent = upstream(sent)
            with fake_device.as_on_cuda():
                gradients = torch.autograd.grad(sent, list(leaves.values()), gradients_sent, allow_unused=True)
            results |= {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return results


def explain(
    kernel: Callable[..., Any],
    args: Sequence[Any] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    arch: str | None = None,
) -> Account:
    """Lists the lines of `kernel`, a function or a module, by what their rounding costs each output and gradient.

    It needs no reference and no GPU: the call is emulated twice, on copies of the arguments.

    Args:
        kernel: The function or module that launches the kernels.
        args: Its positional arguments. Tensors that have `requires_grad`, and a module's parameters, get gradients.
        kwargs: Its keyword arguments.
        arch: The GPU to emulate, sm_90 by default.

    Returns:
        An account, which prints as a table. Its `lines` come costliest first.
    """
    if hasattr(kernel, "arg_names") and hasattr(kernel, "warmup"):
        raise CannotVerify("this is a Triton kernel: give the Python function that launches it")
    if not callable(kernel):
        raise CannotVerify(f"the kernel must be a function or a module, not a {type(kernel).__name__}")
    if callable(args):
        raise CannotVerify("explain takes no reference: call it as explain(kernel, args)")
    if not isinstance(kwargs or {}, Mapping):
        raise CannotVerify(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    args, kwargs = (args,) if isinstance(args, Tensor) else args, dict(kwargs or {})
    if not isinstance(args, tuple | list):
        raise CannotVerify(f"args must be a tuple of the kernel's arguments, not a {type(args).__name__}")
    example, random_state = _named_arguments(kernel, args, kwargs), torch.get_rng_state()

    def prepare() -> Callable[[], dict[str, Any]]:
        torch.set_rng_state(random_state)
        fresh = copy.deepcopy(kernel).cpu() if isinstance(kernel, torch.nn.Module) else kernel
        own_args, own_kwargs = _copied((tuple(args), kwargs), {})
        return partial(_call, fresh, own_args, own_kwargs, example)

    with devices.load("cpu", arch).active(), torch.random.fork_rng(devices=[]):
        found = account.of(prepare)
    if not found.errors and not found.notes:
        raise CannotVerify("there is nothing to explain: the kernel returns no tensor of floats, and changes none")
    return found
