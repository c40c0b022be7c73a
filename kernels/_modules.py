"""Whether a fused kernel may read a module's weights instead of calling the module."""

from typing import Any

import torch
from torch.nn.modules import module as every_module

from fkverify.kernels import _host


def is_observed(module: torch.nn.Module) -> bool:
    """Whether a hook would see a call of it. FSDP gathers a weight in one, and pruning computes one."""
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(own) or bool(
        every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


def is_plain_linear(module: Any) -> bool:
    """Whether calling it is `F.linear` and no more: it is no adapter, and not quantised, offloaded or sharded."""
    return (
        type(module) is torch.nn.Linear
        and "forward" not in module.__dict__
        and not is_observed(module)
        and type(module.weight) in _host.PLAIN_TENSORS
    )
