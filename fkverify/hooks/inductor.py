"""Runs the real `torch.compile` and collects the Triton kernels that Inductor would compile. None of them runs."""

from __future__ import annotations

import contextlib
import logging
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch._dynamo.trace_rules
import torch._inductor.compile_fx
import torch.utils._triton
from torch._dynamo.device_interface import CpuInterface
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.hints import DeviceProperties
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from fkverify.hooks import architecture, tensors
from fkverify.hooks.launches import Specialised, backend_of


@dataclass
class Generated:
    """A kernel in Inductor's output: a copy of one of the user's, or one that Inductor wrote."""

    tuner: Any

    @property
    def name(self) -> str:
        return self.tuner.fn.__name__

    @property
    def is_users(self) -> bool:
        return self.tuner.heuristic_type.name == "USER_AUTOTUNE"

    def specialise(self, target: GPUTarget) -> Specialised:
        kernel, meta, first = self.tuner.fn, self.tuner.triton_meta, self.tuner.configs[0]
        values = {**meta["constants"], **first.kwargs}
        signature = {name: "constexpr" if name in values else meta["signature"][name] for name in kernel.arg_names}
        constants: dict[tuple[int, ...], Any] = {
            (index,): values[name] for index, name in enumerate(kernel.arg_names) if name in values
        }
        options = backend_of(target).parse_options({"num_warps": first.num_warps, "num_stages": first.num_stages})
        return Specialised(kernel, target, {}, options, signature, constants, dict(meta["configs"][0]))


def vary_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the first size symbolic, as `torch.compile` does by itself once it has seen two batch sizes."""
    if tensor.dim():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def prepare() -> None:
    """Dynamo learns torch's functions by their identity, once. That must happen before any of them is patched."""
    torch._dynamo.trace_rules.get_torch_obj_rule_map()


def _posed_attribute(name: str) -> Any:
    """Dynamo reads attributes from its own tensors. It can pose only those that never reach the graph."""
    real = getattr(TensorVariable, f"method_attr_{name}", lambda tensor, tracer: None)

    def read(tensor: Any, tracer: Any) -> Any:
        frame = tracer.output.current_tx
        if tensor.device == torch.device("cpu") and tensors.is_a_targets(frame.f_globals):
            if name != "device":
                return ConstantVariable.create(tensors.ANSWERS[name])
            if (frame.next_instruction.opname, frame.next_instruction.argval) == ("LOAD_ATTR", "type"):
                return ConstantVariable.create(torch.device(str(tensors.POSED_DEVICE)))
        return real(tensor, tracer)

    return mock.patch.object(TensorVariable, f"method_attr_{name}", read, create=True)


@contextlib.contextmanager
def _triton_for_cpu_tensors() -> Iterator[None]:
    """Has Inductor write Triton for CPU tensors, as it would for the default GPU."""
    gpu = architecture.DEFAULT
    properties = {
        "type": "cuda",
        "index": 0,
        "multi_processor_count": gpu.multiprocessors,
        "cc": gpu.target.arch,
        "major": gpu.capability[0],
        "warp_size": gpu.warp_size,
    }
    with (
        config.patch(cpu_backend="triton"),
        mock.patch.object(torch.utils._triton, "has_triton", lambda *args, **kwargs: True),
        mock.patch.object(torch._inductor.scheduler, "has_triton", lambda *args, **kwargs: True, create=True),
        mock.patch.object(CpuInterface, "raise_if_triton_unavailable", staticmethod(lambda *args, **kwargs: None)),
        mock.patch.object(DeviceProperties, "create", classmethod(lambda cls, device: cls(**properties))),
        contextlib.ExitStack() as stack,
    ):
        for name in tensors.ANSWERS:
            stack.enter_context(_posed_attribute(name))
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The compiler's advice on a target would bury the audit's own output."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def collecting(on_gpu: bool) -> Iterator[list[Generated]]:
    """Inductor's caches are off meanwhile, so nothing that was compiled here is ever run later."""
    found: list[Generated] = []

    def collect(compiler: Any, name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        found.append(Generated(getattr(PyCodeCache.load(source), name)))
        return types.SimpleNamespace(run=lambda *args, **kwargs: None)

    with (
        contextlib.nullcontext() if on_gpu else _triton_for_cpu_tensors(),
        # A generated module starts by choosing Triton's driver, which is ours meanwhile.
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
        _quietly(),
        config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(AsyncCompile, "triton", collect),
        # After a graph break a launch is eager, and Dynamo must not trace into what catches it.
        mock.patch.object(JITFunction, "run", torch.compiler.disable(JITFunction.run)),
        mock.patch.object(Autotuner, "run", torch.compiler.disable(Autotuner.run)),
    ):
        torch.compiler.reset()
        try:
            yield found
        finally:
            torch.compiler.reset()
            PyCodeCache.cache_clear()
