"""Has `torch.compile` see the fake GPU, and write for it the Triton kernels that emulation then runs.

Dynamo and Inductor take seconds to import, so each is patched only when it starts to work, and only for that long.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from fkverify.hooks import tensors
from fkverify.hooks.architecture import Architecture
from fkverify.hooks.fake_device import queries
from fkverify.hooks.fake_device.placement import METHODS, means_the_gpu

_CPU = torch.device("cpu")
_DYNAMO = "torch._dynamo.convert_frame"
_BACKENDS: Any = torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper  # `torch.compile` makes one
_INDUCTOR_CALL = torch._TorchCompileInductorWrapper.__call__


def _is_audited() -> bool:
    """The audit has its own way with the compilers, even inside this block."""
    return bool(getattr(sys.modules.get("fkverify.hooks.inductor"), "open_collections", None))


def _as_constants(gpu: Architecture) -> dict[str, Any]:
    """The answers of `torch.cuda`'s functions, by name, in forms that Dynamo can hold."""
    fields = vars(gpu.properties())
    properties = collections.namedtuple("Properties", fields)(**fields)  # type: ignore[misc]
    return queries.about_the_gpu(gpu) | {"get_device_properties": properties, "synchronize": None}


def _question(variable: Any) -> str:
    """The name of the function that Dynamo's variable holds, if it is one of `torch.cuda`'s or stands in for one."""
    function = getattr(variable, "fn", getattr(variable, "value", None))
    if inspect.isfunction(function) and function.__module__ in ("torch.cuda", "torch.accelerator"):
        return function.__name__
    return ""


@contextlib.contextmanager
def _tracing(gpu: Architecture) -> Iterator[None]:
    from torch._dynamo.output_graph import SubgraphTracer
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker

    create_proxy, call_function = SubgraphTracer.create_proxy, InstructionTranslatorBase.call_function
    look_up = TensorVariable.dynamic_getattr
    answers = _as_constants(gpu)

    def on_the_cpu(tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        if means_the_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": _CPU}
        elif kind == "call_method" and target == "to" and len(args) > 1 and means_the_gpu(args[1]):
            args = args[0], _CPU, *args[2:]
        if kind == "call_method" and target == "cuda":
            target, args, kwargs = "to", (args[0], _CPU), {}
        return create_proxy(tracer, kind, target, args, kwargs, *rest, **options)

    def as_torchs_own(tensor: Any, tracer: Any, name: str) -> Any:
        if name in METHODS:
            raise NotImplementedError  # Dynamo then records the call, and does not trace into our stand-in
        return look_up(tensor, tracer, name)

    def answering(tracer: Any, function: Any, *args: Any, **kwargs: Any) -> None:
        name = _question(function) if tensors.is_a_targets(tracer.f_globals) else ""
        if name in answers:
            tracer.push(VariableTracker.build(tracer, answers[name]))
        elif getattr(function, "value", None) is torch.cuda.device:  # there is no other GPU to switch to
            call_function(tracer, VariableTracker.build(tracer, contextlib.nullcontext), [], {})
        else:
            call_function(tracer, function, *args, **kwargs)

    def fake_attribute(name: str, answer: Any) -> Callable[..., Any]:
        real = getattr(TensorVariable, f"method_attr_{name}", lambda tensor, tracer: None)

        def read(tensor: Any, tracer: Any) -> Any:
            if tensor.device == _CPU and tensors.is_a_targets(tracer.output.current_tx.f_globals):
                return ConstantVariable.create(answer)
            return real(tensor, tracer)

        return read

    places = tensors.ANSWERS | {"device": tensors.GPU}
    attributes = {f"method_attr_{name}": fake_attribute(name, answer) for name, answer in places.items()}
    with (
        mock.patch.object(SubgraphTracer, "create_proxy", on_the_cpu),
        mock.patch.object(InstructionTranslatorBase, "call_function", answering),
        mock.patch.multiple(TensorVariable, create=True, dynamic_getattr=as_torchs_own, **attributes),  # type: ignore[call-overload]
        mock.patch.object(torch.utils._triton, "has_triton", lambda *args, **kwargs: True),
    ):
        yield


def _forget_compiled_code() -> None:
    """What was compiled for the CPU must not run in emulation, nor the reverse."""
    if _DYNAMO in sys.modules and sys.modules[_DYNAMO].input_codes.seen:
        torch.compiler.reset()


@contextlib.contextmanager
def for_the_gpu(gpu: Architecture) -> Iterator[None]:
    is_hooked = False

    def hook_dynamo() -> None:
        nonlocal is_hooked
        from torch._dynamo import convert_frame

        def compile_for_fake_gpu(*args: Any, real: Callable[..., Any] = convert_frame._compile, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if _is_audited() else _tracing(gpu):
                return real(*args, **kwargs)

        if not is_hooked:
            is_hooked = True
            stack.enter_context(mock.patch.object(convert_frame, "_compile", compile_for_fake_gpu))

    def hooking_dynamo(init: Callable[..., None]) -> Callable[..., None]:
        def hooking(*args: Any, **kwargs: Any) -> None:
            hook_dynamo()
            init(*args, **kwargs)

        return hooking

    def call_inductor(*args: Any, **kwargs: Any) -> Any:
        from fkverify.hooks import inductor

        with contextlib.nullcontext() if _is_audited() else inductor.emulating(gpu):
            return _INDUCTOR_CALL(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        _forget_compiled_code()
        stack.callback(_forget_compiled_code)
        if _DYNAMO in sys.modules:
            hook_dynamo()
        else:
            for backend in _BACKENDS:
                stack.enter_context(mock.patch.object(backend, "__init__", hooking_dynamo(backend.__init__)))
        stack.enter_context(mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", call_inductor))
        yield
