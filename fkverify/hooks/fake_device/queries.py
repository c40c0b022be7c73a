"""What `torch.cuda` and its kin tell a target about the GPU that is not there."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._triton

from fkverify.hooks import architecture, descriptors
from fkverify.hooks.fake_device import callers, streams
from fkverify.hooks.tensors import is_a_targets

_CUDA_VERSION = "12.8"  # for a torch that was built without CUDA: the first release that supports sm_100
_WITHOUT_EFFECT = (
    *("init", "_lazy_init", "set_device", "set_device_index", "set_sync_debug_mode"),
    *("empty_cache", "ipc_collect", "_sleep", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"),
)
_ASKING_FOR_A_COPY_ENGINE = (
    *("has_triton_tma", "has_triton_tma_device", "has_triton_stable_tma_api", "has_triton_tensor_descriptor_host_tma"),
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


def _actions() -> dict[str, Callable[..., Any]]:
    generator = streams.Philox()
    return {
        **dict.fromkeys(_WITHOUT_EFFECT, _constant(None)),
        **dict.fromkeys(_MEMORY_COUNTERS, _constant(0)),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "memory_summary": _constant("Emulation does not count memory."),
        "is_current_stream_capturing": _constant(False),
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "synchronize": streams.synchronize,
        **dict.fromkeys(("stream", "StreamContext"), streams.on_stream),
        **dict.fromkeys(("device_of", "device_index", "_DeviceGuard"), _constant(contextlib.nullcontext())),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), generator.manual_seed),
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "set_rng_state_all": lambda new_states: torch.set_rng_state(*new_states),
        "_get_generator": _constant(generator),
    }


class _Answers:
    """Functions that answer while the block lasts. A module that imported one by name gets the real one later."""

    def __init__(self) -> None:
        self.lasting, self.were_asked = True, False

    def function(self, real: Callable[..., Any], fake: Callable[..., Any], is_a_question: bool) -> Callable[..., Any]:
        @functools.wraps(real, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_a_question and not torch.compiler.is_dynamo_compiling():
                self.were_asked |= is_a_targets(sys._getframe(1).f_globals)
            return (fake if self.lasting else real)(*args, **kwargs)

        return call


@contextlib.contextmanager
def answered_as(gpu: architecture.Architecture) -> Iterator[None]:
    answers, actions = _Answers(), _actions()
    questions = {name: _constant(answer) for name, answer in about_the_gpu(gpu).items()}

    def functions(module: Any) -> dict[str, Any]:
        return {
            name: answers.function(vars(module)[name], fake, is_a_question=name in questions)
            for name, fake in (questions | actions).items()
            if name in vars(module)
        }

    objects = {
        "Stream": streams.Stream,
        "ExternalStream": streams.Stream,
        "Event": streams.Event,
        "CUDAGraph": streams.Graph,
        "default_generators": (actions["_get_generator"](),),
    }
    versions = {"cuda": torch.version.cuda or _CUDA_VERSION, "hip": None}
    if gpu.is_amd:
        versions = {"cuda": None, "hip": architecture.HIP_VERSION}
    with (
        callers.replaced(torch.cuda, functions(torch.cuda) | objects),
        callers.replaced(torch.accelerator, functions(torch.accelerator)),
        callers.replaced(torch.utils._triton, functions(torch.utils._triton)),
        callers.replaced(torch.version, versions),
        # The plain formula stays allowed, and stands in for the attention kernels that the CPU lacks.
        callers.replaced(torch._C, {"_cuda_getCurrentRawStream": _constant(0), "_set_sdp_use_math": _constant(None)}),
    ):
        try:
            yield
        finally:
            answers.lasting = False
            if answers.were_asked:  # the search takes a tenth of a second
                architecture.forget_cached_answers()
