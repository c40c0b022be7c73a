"""Runs the real `torch.compile` and takes the Triton kernels that Inductor would compile: to audit or to emulate."""

from __future__ import annotations

import contextlib
import logging
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
from torch._inductor.exc import InductorError
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from triton.backends.compiler import GPUTarget

from fkverify.errors import EmulationUnsupported, one_line
from fkverify.hooks import architecture, autotuning, tensors
from fkverify.hooks.launches import Specialised, backend_of
from fkverify.hooks.untraced import untraced

open_collections: list[list[Generated]] = []  # of each `collecting` block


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

    def specialise(self, target: GPUTarget, chosen: Any = None) -> Specialised:
        """The kernel with the types that Inductor declares, and by default its first configuration."""
        kernel, meta, chosen = self.tuner.fn, self.tuner.triton_meta, chosen or self.tuner.configs[0]
        values = {**meta["constants"], **chosen.kwargs}
        signature = {name: "constexpr" if name in values else meta["signature"][name] for name in kernel.arg_names}
        constants: dict[tuple[int, ...], Any] = {
            (index,): values[name] for index, name in enumerate(kernel.arg_names) if name in values
        }
        options = backend_of(target).parse_options({"num_warps": chosen.num_warps, "num_stages": chosen.num_stages})
        return Specialised(kernel, target, {}, options, signature, constants, dict(meta["configs"][0]))


@dataclass
class _Emulated(Generated):
    """Takes the place of the compiled kernel in Inductor's wrapper."""

    target: GPUTarget

    @untraced
    def run(self, *args: Any, stream: object = None) -> None:
        def launch(chosen: Any) -> None:
            kernel, meta = self.specialise(self.target, chosen), self.tuner.triton_meta
            values, grid = self.tuner._interpret_args_grid(args, chosen)
            names = [name for name, kind in meta["signature"].items() if kind != "constexpr"]
            if len(names) != len(values):  # the wrapper passes some constants too
                declared = {each.name for each in kernel.kernel.params if each.is_constexpr}
                names = [name for name in meta["signature"] if name not in (*declared, *chosen.kwargs)]
            # Inductor checks its indices with assertions, and turns Triton's overflow checks off.
            options = {"debug": self.tuner.inductor_meta.get("assert_indirect_indexing", True)}
            options |= {"sanitize_overflow": False, "enable_fp_fusion": meta.get("enable_fp_fusion", True)}
            kernel.options = replace(kernel.options, **options)
            kernel.arguments = dict(zip(names, values, strict=True))
            kernel.kernel.run(kernel, grid=grid, warmup=False)

        autotuning.first_taken(self.name if self.is_users else None, self.tuner.configs, self.tuner.configs, launch)


def vary_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the first size symbolic, as `torch.compile` does by itself once it has seen two batch sizes."""
    if tensor.dim():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def prepare() -> None:
    """Has Dynamo learn torch's functions. It does so once, by their identity, so none may be patched yet."""
    torch._dynamo.trace_rules.get_torch_obj_rule_map()


def _fake_attribute(name: str) -> Any:
    """Fakes a tensor's attribute for Dynamo.

    Dynamo reads attributes from its own tensors. It can fake only those that never reach the graph.
    """
    real = getattr(TensorVariable, f"method_attr_{name}", lambda tensor, tracer: None)

    def read(tensor: Any, tracer: Any) -> Any:
        frame = tracer.output.current_tx
        if tensor.device == torch.device("cpu") and tensors.is_a_targets(frame.f_globals):
            if name != "device":
                return ConstantVariable.create(tensors.ANSWERS[name])
            if (frame.next_instruction.opname, frame.next_instruction.argval) == ("LOAD_ATTR", "type"):
                return ConstantVariable.create(torch.device(str(tensors.FAKE_DEVICE)))
        return real(tensor, tracer)

    return mock.patch.object(TensorVariable, f"method_attr_{name}", read, create=True)


@contextlib.contextmanager
def _triton_for_cpu_tensors(gpu: architecture.Architecture) -> Iterator[None]:
    """Has Inductor write Triton for CPU tensors, as it would for this GPU."""
    properties = {
        "type": gpu.target.backend,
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
    ):
        yield


@contextlib.contextmanager
def _taking_kernels(take: Callable[[Any], Any]) -> Iterator[None]:
    """Intercepts the kernels that Inductor generates.

    `take` gets each kernel's tuner, and returns what the wrapper will run. Inductor's caches keep none of it.
    """

    def load(compiler: Any, name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        return take(getattr(PyCodeCache.load(source), name))

    with (
        # A generated module starts by choosing Triton's driver, which is ours meanwhile.
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
        config.patch(fx_graph_cache=False, compile_threads=1, autotune_local_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(AsyncCompile, "triton", load),
    ):
        try:
            yield
        finally:
            PyCodeCache.cache_clear()


@contextlib.contextmanager
def emulating(gpu: architecture.Architecture) -> Iterator[None]:
    """What Inductor compiles in this block, backward pass included, launches its kernels as a wrapper would."""
    with (
        _triton_for_cpu_tensors(gpu),
        # Inductor would pass a 0-d CPU tensor by value. Here it stands for a GPU's, which a kernel loads.
        mock.patch.object(GraphLowering, "is_unspec_arg", lambda graph, name: False),
        _taking_kernels(lambda tuner: _Emulated(tuner, gpu.target)),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        try:
            yield
        except InductorError as error:
            raise EmulationUnsupported(f"Inductor cannot write Triton for CPU tensors: {one_line(error)}") from None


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
    """Collects the kernels that Inductor generates. None of the kernels runs, now or later."""
    found: list[Generated] = []

    def collect(tuner: Any) -> Any:
        found.append(Generated(tuner))
        return types.SimpleNamespace(run=lambda *args, **kwargs: None)

    with _quietly(), _taking_kernels(collect), contextlib.ExitStack() as stack:
        if not on_gpu:
            stack.enter_context(_triton_for_cpu_tensors(architecture.DEFAULT))
            for name in tensors.ANSWERS:
                stack.enter_context(_fake_attribute(name))
        open_collections.append(found)
        stack.callback(open_collections.pop)
        stack.callback(torch.compiler.reset)
        torch.compiler.reset()
        yield found
