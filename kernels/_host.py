"""What the kernels' host code shares: checks of arguments, and the launch."""

from __future__ import annotations

import importlib
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from fkverify.kernels import _launcher

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
VECTOR_BYTES = 16  # the widest access of one thread
_BACKENDS = ("auto", "triton", "cute")
_NUMBERS = (int, float, torch.SymFloat, torch.SymInt)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_OLDEST_CUTE = (4, 7)  # as the `cute` extra in pyproject.toml
_NOTHING = nullcontext()
_FP32 = torch.finfo(torch.float32)

LIBRARY = torch.library.Library("fkverify", "FRAGMENT")
plans = _launcher.BoundedCache()  # launches that are ready but for their tensors, by all that went into them
new_like = partial(torch.empty_like, memory_format=torch.contiguous_format)


def require_tensor(op: str, name: str, value: object, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{op}: {name} has dtype {value.dtype}; it must be one of {', '.join(map(str, dtypes))}")


def require_same_device(op: str, name: str, tensor: torch.Tensor, first_name: str, first: torch.Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(f"{op}: {name} is on {tensor.device} but {first_name} is on {first.device}")


def require_number(op: str, name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{op}: {name} must be a Python number, not {type(value).__name__}")


def require_fp32_range(op: str, name: str, value: float) -> None:
    if value != 0 and not _FP32.tiny <= abs(value) <= _FP32.max:
        raise ValueError(f"{op}: {name} must be finite and in float32's normal range, not {value}")


def require_backend(op: str, backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"{op}: backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")


def can_launch_on(tensor: torch.Tensor) -> bool:
    """CPU tensors are accepted only while Triton itself runs on the CPU, as it does in emulation."""
    try:
        return tensor.is_cuda or triton.runtime.driver.active.get_active_torch_device() == tensor.device
    except RuntimeError:  # Triton has no driver on this machine
        return False


def is_real_gpu(tensor: torch.Tensor) -> bool:
    """An emulator may have tensors pass for a GPU's, but it brings a driver of its own."""
    return tensor.is_cuda and type(triton.runtime.driver.active).__module__.startswith("triton.")


def require_gpu(op: str, tensor: torch.Tensor) -> None:
    if not (tensor.is_cuda or can_launch_on(tensor)):
        raise ValueError(
            f"{op}: the tensors are on {tensor.device}, and this kernel needs a CUDA GPU; "
            "to run it on CPU tensors, call it inside `with fkverify.emulate():`"
        )


def is_traced(*tensors: torch.Tensor) -> bool:
    """Whether the call must go through its custom op. A plain eager call saves the dispatcher's time."""
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or tensor.is_meta:
            return True
    return is_in_torch_dispatch_mode()


def needs_gradient(*tensors: torch.Tensor) -> bool:
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def needs_op(*tensors: torch.Tensor) -> bool:
    """Whether a call must go through its custom op, which is also its way into autograd."""
    return needs_gradient(*tensors) or is_traced(*tensors)


def entry(tensors: Sequence[torch.Tensor], *, traced: Any, with_autograd: Any, plain: Any) -> Any:
    """Which of an op's three forms a call takes: the custom op, the autograd function, or the bare launch."""
    return traced if is_traced(*tensors) else with_autograd if needs_gradient(*tensors) else plain


def graph_is_kept() -> bool:
    """Whether autograd keeps what was saved. If it does not, the backward pass may overwrite that."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the Python around it that serves `torch.func`: microseconds of a small call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def define_op(name: str, function: Any, fake: Any) -> Any:
    """The wrappers of `custom_op` would take as long as the function, in each layer of a compiled model."""
    LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fkverify, name).default
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op


def without_derivative(op: str, backward_op: Any) -> Callable[..., Any]:
    """The backward pass of a `define_op`, for `create_graph=True`."""

    class LastDerivative(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
            return tuple(backward_op(*inputs))

        @staticmethod
        def backward(ctx: Any, *upstreams: torch.Tensor) -> None:
            raise RuntimeError(f"{op} has no second derivative")

    return LastDerivative.apply


def spread_out(gradients: Iterable[torch.Tensor], needs: Iterable[bool]) -> list[torch.Tensor | None]:
    """A custom op cannot return None, so it leaves out the gradients that are not needed. This puts them back."""
    given = iter(gradients)
    return [next(given) if needed else None for needed in needs]


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix with the same last size, even if that is 0."""
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def shaped(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The tensor in this shape, but as no view, which autograd would not let the caller edit in place."""
    return tensor if tensor.shape == shape else tensor.view(shape).detach()


def _autocast_dtype(like: torch.Tensor) -> torch.dtype | None:
    device = like.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def product_dtype(x: torch.Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply `x`."""
    return (x.dtype in FLOATS and _autocast_dtype(x)) or x.dtype


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matrix product, cast as `F.linear` would cast them. All but the first may be None."""
    dtype = _autocast_dtype(tensors[0])
    return tensors if dtype is None else tuple(None if tensor is None else tensor.to(dtype) for tensor in tensors)


@cache
def cute_module(folder: str) -> Any:
    """An op's CuTe DSL kernels, or the reason that they cannot be imported."""
    try:
        importlib.import_module("tvm_ffi")
        # An older release may import, and fail only when a kernel is compiled.
        version = getattr(importlib.import_module("cutlass"), "__version__", "unknown")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_CUTE:
            return f"its version is {version}, and the kernels need {'.'.join(map(str, _OLDEST_CUTE))} or later"
        return importlib.import_module(f"fkverify.kernels.{folder}._cute")
    except ImportError as error:
        return str(error)


def require_cute(op: str, folder: str, like: torch.Tensor) -> Any:
    module = cute_module(folder)
    if isinstance(module, str):
        raise ImportError(f'{op}: backend="cute" needs CuTe DSL; in the checkout, pip install ".[cute]" ({module})')
    if not (gpu := architecture(like)).startswith("sm_"):
        raise ValueError(f'{op}: backend="cute" needs an NVIDIA GPU, and this one is {gpu}')
    return module


def _target_name() -> str:
    target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


@cache
def gpu_architecture(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    return properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"


@cache
def _gpu_multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def multiprocessors(tensor: torch.Tensor) -> int:
    """The GPU's multiprocessors.

    For a CPU tensor a few, so that in emulation too a persistent program takes several tiles.
    """
    return _gpu_multiprocessors(tensor.get_device()) if tensor.is_cuda else 3


@cache
def is_whole_hopper(index: int) -> bool:
    """A slice of one (MIG) may have too few neighbouring multiprocessors for a large cluster."""
    return gpu_architecture(index) == "sm_90" and _gpu_multiprocessors(index) > 100


def architecture(tensor: torch.Tensor) -> str:
    """The GPU's architecture, such as "sm_90" or "gfx942". For a CPU tensor, the one that Triton is compiling for."""
    return gpu_architecture(tensor.get_device()) if tensor.is_cuda else _target_name()


def place(tensor: torch.Tensor) -> int | str:
    """What a plan or a compiled function is for: a GPU by its index, or an emulated one by its architecture."""
    return tensor.get_device() if tensor.is_cuda else _target_name()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@lru_cache(maxsize=None, typed=True)
def constant(record: tuple[Any, ...]) -> Any:
    """A named tuple that a kernel takes as one `tl.constexpr`."""
    return triton.language.constexpr(record)


def is_aligned(*tensors: torch.Tensor) -> bool:
    """Whether every row is whole 16-byte vectors. Kernels that are told so are compiled for two layouts, where Triton's
    own guesses about each stride and size would make dozens."""
    bits = 0
    for tensor in tensors:
        *strides, step = tensor.stride()
        if step != 1 or tensor.data_ptr() % VECTOR_BYTES or 0 in strides:
            return False
        for number in (tensor.shape[-1], *strides):
            bits |= number
    return bits % 8 == 0  # elements: a vector of 16-bit ones, and two of fp32


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """True unless each element is sure to have its own memory."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return True
            reach += (size - 1) * stride
    return False


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = sorted((a, b), key=torch.Tensor.data_ptr)
    gap = (b.data_ptr() - a.data_ptr()) // a.element_size()
    if gap > sum((size - 1) * stride for size, stride in zip(a.shape, a.stride(), strict=True)):
        return False
    if a.dim() < 2 or a.stride() != b.stride() or a.stride(-1) != 1:
        return True
    # Column ranges of one wider matrix, such as the halves of a fused projection.
    pitch, width = a.stride(-2), a.shape[-1]
    return not (width <= gap <= pitch - width and all(stride % pitch == 0 for stride in a.stride()[:-1]))


def can_overwrite(written: tuple[torch.Tensor, ...], read: torch.Tensor) -> bool:
    """Whether tensors of one shape can be written, element by element, without disturbing each other or `read`."""
    pairs = itertools.combinations((*written, read), 2)
    return not any(map(overlaps_itself, written)) and not any(_may_overlap(a, b) for a, b in pairs)


@cache
def _has_one_gpu() -> bool:
    return torch.cuda.device_count() == 1


def on_device(index: int) -> AbstractContextManager[Any]:
    """Makes a GPU the current one.

    Usually it is the current one already, and switching would cost microseconds. -1 is the CPU.
    """
    is_current = index < 0 or _has_one_gpu() or index == torch.cuda.current_device()
    return _NOTHING if is_current else torch.cuda.device(index)


def bound_to_device(index: int, call: Callable[..., None]) -> Callable[..., None]:
    """`call` within `on_device`. With one GPU it is `call` itself, as even an idle `with` slows a small call."""

    def bound(*arguments: Any) -> None:
        with on_device(index):
            call(*arguments)

    return call if index < 0 or _has_one_gpu() else bound


def planned(plan: Callable[..., Any], like: torch.Tensor, *settings: Any) -> Any:
    """`plan(like, *settings)`, worked out once. Of `like`, the plan may read the dtype and the device alone."""
    key = plan, place(like), like.dtype, settings
    return plans.get(key) or plans.keep(key, plan(like, *settings))


def launch(kernel: Any, grid: tuple[int, ...], near: torch.Tensor, arguments: tuple[Any, ...], **options: Any) -> None:
    """Launches on the device of `near`, with no multiply-add but those that the kernel spells out."""
    device, options["enable_fp_fusion"] = near.get_device(), False
    bound_to_device(device, _launcher.run)(kernel, (*grid, 1, 1)[:3], device, options, arguments)


def followed_by(*fixed: Any) -> _launcher.Complete:
    """The `complete` of a kernel that takes its tensors first."""
    rest = list(fixed)
    return lambda tensors: tensors + rest


def prepare(
    kernel: Any, grid: tuple[int, ...], near: torch.Tensor, complete: _launcher.Complete, **options: Any
) -> Callable[..., None]:
    """A `launch` for `plans`. It takes tensors or None, and `complete` makes all arguments from a list of those.

    `complete` may be given addresses in place of tensors. As it is kept, it must hold no tensor.
    """
    device, options["enable_fp_fusion"] = near.get_device(), False
    return bound_to_device(device, _launcher.prepared(kernel, (*grid, 1, 1)[:3], device, options, complete))


def prepare_ends(
    kernel: Any, grid: tuple[int, ...], near: torch.Tensor, last: tuple[Any, ...], **options: Any
) -> Callable[..., None]:
    """Likewise, for a kernel with descriptors: see `_launcher.with_prepared_ends`."""
    device, options["enable_fp_fusion"] = near.get_device(), False
    return bound_to_device(device, _launcher.with_prepared_ends(kernel, (*grid, 1, 1)[:3], device, options, last))
