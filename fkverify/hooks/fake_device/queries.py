"""What `torch.cuda` and its kin tell a target about the GPU that is not there."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils._triton

from fkverify.hooks import architecture, caches, descriptors, redirecting
from fkverify.hooks.fake_device import callers, generators, smi, streams
from fkverify.hooks.tensors import is_a_targets
from fkverify.hooks.untraced import untraced

_CUDA_VERSION = "12.8"  # for a torch that was built without CUDA: the first release that supports sm_100
_WITHOUT_EFFECT = (
    *("init", "_lazy_init", "set_device", "set_device_index", "set_sync_debug_mode"),
    *("empty_cache", "ipc_collect", "_sleep", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"),
)
_ASKING_FOR_A_COPY_ENGINE = (
    *("has_triton_tma", "has_triton_tma_device", "has_triton_stable_tma_api", "has_triton_tensor_descriptor_host_tma"),
)
_KEPT_BY_LIBRARIES = (
    *("is_available", "device_count", "current_device", "current_stream", "synchronize", "is_bf16_supported"),
    *("get_device_properties", "get_device_capability", "get_device_name", "mem_get_info"),
)
_MEMORY_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


def _constant(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def about_the_gpu(gpu: architecture.Architecture) -> dict[str, Any]:
    """The answers that a library may cache, by the name of the function."""
    return {
        **architecture.answers(gpu),
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device_index": 0,
        "current_accelerator": torch.device("cuda"),
        "is_bf16_supported": True,
        "is_tf32_supported": True,
        "get_arch_list": [gpu.name],
        "mem_get_info": (gpu.properties().total_memory,) * 2,
        "has_triton": True,
        **dict.fromkeys(_ASKING_FOR_A_COPY_ENGINE, descriptors.has_copy_engine(gpu.target)),
    }


def _actions(generator: generators.Philox) -> dict[str, Callable[..., Any]]:
    def manual_seed(seed: int) -> None:
        """Seeds both generators.

        Outside a target's call, as in a maker of inputs, tensors for "cuda" are drawn by the CPU's generator.
        """
        generator.manual_seed(seed)
        torch.default_generator.manual_seed(int(seed))

    return {
        **dict.fromkeys(_WITHOUT_EFFECT, _constant(None)),
        **dict.fromkeys(_MEMORY_COUNTERS, _constant(0)),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "memory_summary": _constant("Emulation does not count memory."),
        "_is_in_bad_fork": _constant(False),  # or `torch.manual_seed` would leave the GPU out in a fork
        "is_current_stream_capturing": _constant(False),
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "synchronize": streams.synchronize,
        **dict.fromkeys(("stream", "StreamContext"), streams.on_stream),
        **dict.fromkeys(("device_of", "device_index", "_DeviceGuard"), _constant(contextlib.nullcontext())),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), manual_seed),
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": lambda new_state, device=None: generator.set_state(new_state),
        "set_rng_state_all": lambda new_states: generator.set_state(*new_states),
        "_get_generator": _constant(generator),
    }


class _Answers:
    """The fake GPU's functions, by name."""

    def __init__(self, gpu: architecture.Architecture, generator: generators.Philox) -> None:
        self._questions = {name: _constant(answer) for name, answer in about_the_gpu(gpu).items()}
        self.functions = self._questions | _actions(generator)
        self.gpu = gpu
        self._is_new = not _answering or _answering[-1].gpu != gpu  # or else the outer block has the same answers
        self.cached: caches.CachedAnswers | None = None  # from the first question on: the search for them is slow

    def of(self, name: str, caller: FrameType) -> Callable[..., Any]:
        if not self._is_new and name in self._questions:
            return _answering[_answering.index(self) - 1].of(name, caller)
        is_a_question = name in self._questions and not torch.compiler.is_dynamo_compiling()
        if is_a_question and self.cached is None and is_a_targets(caller.f_globals):
            self.cached = caches.CachedAnswers()
        return self.functions[name]


_answering: list[_Answers] = []  # the innermost block's last


def _stand_in(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    """A library may keep it. It answers for whichever GPU is faked when it is called, or else as torch does."""

    @functools.wraps(real, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return (_answering[-1].of(name, sys._getframe(1)) if _answering else real)(*args, **kwargs)

    return call


@untraced
def _answer_if_a_target_asks(name: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(2)
    return (_answering[-1].of(name, caller) if is_a_targets(caller.f_globals) else real)(*args, **kwargs)


@contextlib.contextmanager
def _also_under_other_names() -> Iterator[None]:
    """Also redirects the queries, for a library that took torch's own functions by name, before any GPU was faked."""
    with contextlib.ExitStack() as stack:
        for name in _KEPT_BY_LIBRARIES:
            function = inspect.unwrap(vars(torch.cuda)[name])
            if inspect.isfunction(function) and not redirecting.is_forwarding(function.__code__):
                stack.enter_context(redirecting.redirected(function, functools.partial(_answer_if_a_target_asks, name)))
        yield


def _smi_fields(gpu: architecture.Architecture) -> dict[str, str]:
    memory = f"{gpu.properties().total_memory >> 20} MiB"
    identity = {"index": "0", "count": "1", "name": gpu.gpu, "uuid": "GPU-emulated"}
    return identity | {"compute_cap": "{}.{}".format(*gpu.capability), "memory.total": memory, "memory.free": memory}


@contextlib.contextmanager
def _answered_by(answers: _Answers) -> Iterator[None]:
    _answering.append(answers)
    try:
        yield
    finally:
        _answering.pop()
        if answers.cached:
            answers.cached.restore()


@contextlib.contextmanager
def answered_as(gpu: architecture.Architecture) -> Iterator[None]:
    def functions(module: Any) -> dict[str, Any]:
        return {name: _stand_in(name, vars(module)[name]) for name in answers.functions if name in vars(module)}

    classes = {"Stream": streams.Stream, "Event": streams.Event}
    cuda_classes = classes | {"ExternalStream": streams.Stream, "CUDAGraph": streams.Graph}
    versions = {"cuda": torch.version.cuda or _CUDA_VERSION, "hip": None}
    if gpu.is_amd:
        versions = {"cuda": None, "hip": architecture.HIP_VERSION}
    with (
        generators.with_a_default() as generator,
        _answered_by(answers := _Answers(gpu, generator)),
        _also_under_other_names(),
        callers.replaced(torch, classes),
        callers.replaced(torch.cuda, functions(torch.cuda) | cuda_classes | {"default_generators": (generator,)}),
        callers.replaced(torch.accelerator, functions(torch.accelerator)),
        callers.replaced(torch.utils._triton, functions(torch.utils._triton)),
        callers.replaced(torch.version, versions),
        # The plain formula stays allowed, and stands in for the attention kernels that the CPU lacks.
        callers.replaced(torch._C, {"_cuda_getCurrentRawStream": _constant(0), "_set_sdp_use_math": _constant(None)}),
        contextlib.nullcontext() if gpu.is_amd else smi.on_the_path(_smi_fields(gpu)),
    ):
        yield
