"""Makes autocast for "cuda" reach the CPU tensors that stand for a GPU's.

The CPU's autocast is switched on with it, and is given the ops that only CUDA's casts, such as `softmax` and `sum`.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.amp import autocast_mode

from fkverify.hooks.dispatch import tree_leaves, tree_map_only
from fkverify.hooks.untraced import untraced

Policy = Callable[[set[torch.dtype]], torch.dtype]  # from the dtypes of an op's arguments to the one that they get

_ENTER, _EXIT, _CAST = torch.autocast.__enter__, torch.autocast.__exit__, autocast_mode._cast
_KEY = torch._C.DispatchKey.AutocastCPU
# torch's lists differ between releases, and this is the one place where they can be read.
_HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"
_POLICIES: dict[str, Policy] = {
    "LOWER_PRECISION_FP": lambda dtypes: torch.get_autocast_dtype("cuda"),
    "FP32": lambda dtypes: torch.float32,
    "FP32_SET_OPT_DTYPE": lambda dtypes: torch.float32,
    "PROMOTE": lambda dtypes: torch.float32 if torch.float32 in dtypes else torch.get_autocast_dtype("cuda"),
}
_libraries: list[Any] = []  # holds the further ops' kernels, from the first autocast of a `following_cuda` block on


@functools.cache
def _cast_by_cuda_alone() -> dict[Any, Policy]:
    header, ops = _HEADER.read_text().replace("\\\n", ""), {}
    for name, policy in _POLICIES.items():
        (listed,) = re.findall(rf"#define AT_FORALL_{name}\(_\)(.*)", header)
        for op, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            ops[getattr(getattr(torch.ops.aten, op), overload or "default")] = policy
    return {op: policy for op, policy in ops.items() if not op.has_kernel_for_dispatch_key(_KEY)}


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _casting(op: Any, policy: Policy) -> Callable[..., Any]:
    @untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
            if torch.is_autocast_enabled("cuda"):
                dtype = policy({leaf.dtype for leaf in tree_leaves(args) if _is_eligible(leaf)})
                args = tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if _is_eligible(tensor) else tensor, args)
            return op(*args, **kwargs)

    return kernel


def _enter(context: Any) -> Any:
    if context.device == "cuda":
        if not _libraries:
            _libraries.append(library := torch.library.Library("aten", "IMPL"))
            for op, policy in _cast_by_cuda_alone().items():
                library.impl(op, _casting(op, policy), _KEY.name)
        before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        vars(context).setdefault("cpu_states", []).append(before)  # a decorator's context is entered recursively
        _set_for_the_cpu(context._enabled, context.fast_dtype)
    return _ENTER(context)


def _exit(context: Any, *error: Any) -> Any:
    if states := vars(context).get("cpu_states"):
        _set_for_the_cpu(*states.pop())
    return _EXIT(context, *error)


def _set_for_the_cpu(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)


def _cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """Casts a value for `custom_fwd(cast_inputs=...)`."""
    return _CAST(value, "cpu" if device_type == "cuda" else device_type, dtype)


@contextlib.contextmanager
def following_cuda() -> Iterator[None]:
    try:
        with (
            mock.patch.multiple(torch.autocast, __enter__=_enter, __exit__=_exit),
            mock.patch.object(autocast_mode, "_cast", _cast),
        ):
            yield
    finally:
        while _libraries:
            _libraries.pop()._destroy()
