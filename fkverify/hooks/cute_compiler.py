"""Makes CuTe DSL compile for emulation: for a GPU that is not there, with line information, and to PTX."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, Protocol
from unittest import mock

from fkverify.errors import EmulationUnsupported
from fkverify.hooks import cute_functions, importing

_BINARY = re.compile(r'(llvm\.mlir\.global internal constant @\w+_binary\()"[^"]*"')
_DUMPED_AT = re.compile(r"dump-ptx-path='([^']*)'")
_CALL_OF_CUDA = re.compile(r"llvm\.call @(_cu\w+|cuda_dialect_\w+_library_once)\(")


class CuteBuilds(cute_functions.CuteEmulation, Protocol):
    def symbol_for(self, symbol: str) -> str:
        """What host code is to call in place of this function of CUDA's."""

    def cached(self, key: tuple[Any, ...], make: Callable[[], str]) -> str: ...

    def capsule(self, tensor: Any, is_ffi: bool) -> Any:
        """What to give the DSL in place of a tensor that it is to take through DLPack."""

    def ffi_function(self, function: Any, names: list[str]) -> Any:
        """What the program gets in place of a TVM-FFI function that was built for emulation."""


def _with_ptx(text: str, ptx: bytes) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%02X" % byte[0][0], ptx.rstrip(b"\0") + b"\0").decode()
    text, count = _BINARY.subn(lambda start: f'{start[1]}"{escaped}"', text)
    if count != 1:
        raise EmulationUnsupported("emulation cannot find the kernels in what this release of CuTe DSL compiles")
    return text


def _lowered(lower: Callable[[str], Any], pipeline: str) -> str:
    """The host code in MLIR's LLVM dialect, which holds the kernels' PTX."""
    with tempfile.TemporaryDirectory() as folder:
        if not _DUMPED_AT.search(pipeline):
            pipeline = pipeline.replace("cubin-format=bin", f"cubin-format=bin dump-ptx-path='{folder}/kernels'", 1)
        text = lower(pipeline).operation.get_asm(large_elements_limit=None)
        if "@_cudaLibraryLoadData(%" not in text:  # it launches nothing
            return str(text)
        dumped = Path(found[1] if (found := _DUMPED_AT.search(pipeline)) else folder)
        files = sorted(dumped.parent.glob(f"{dumped.name}*.ptx"), key=lambda file: file.stat().st_mtime)
        if not files:
            raise EmulationUnsupported("emulation lacks CuTe DSL's custom pipelines, which keep no PTX")
        return _with_ptx(text, files[-1].read_bytes())


def _compiling(builds: CuteBuilds, real: Any, compiler: Any, module: Any, pipeline: str, *args: Any, **kw: Any) -> Any:
    parse, add_ffi = type(module).parse, compiler._post_compile_hook

    def lower(pipeline: str) -> Any:
        with mock.patch.object(compiler, "_post_compile_hook", None):
            return real(compiler, module, pipeline, *args, **kw)

    make = functools.partial(_lowered, lower, pipeline)
    if "dump-" in pipeline or "link-libraries" in pipeline:  # it is to write files, or reads some
        text = make()
    else:
        version = sys.modules["cutlass"].__version__, sys.modules["cutlass"].__file__
        text = builds.cached((version, pipeline, module.operation.get_asm(enable_debug_info=True)), make)
    if add_ffi:
        add_ffi(with_ffi := parse(text))
        text = with_ffi.operation.get_asm()
    renamed = {symbol: builds.symbol_for(symbol) for symbol in _CALL_OF_CUDA.findall(text)}
    return parse(re.sub(r"@(\w+)\(", lambda call: f"@{renamed.get(call[1], call[1])}(", text))


def _parameter_names(code: bytes) -> list[str]:
    """The parameters' names of an exported function, which holds its signature for its error messages."""
    found = re.search(rb"when calling: `(?!module_init)\w+\((.*?)\)`", code)
    signature, shorter = "", found[1].decode() if found else ""
    while shorter != signature:
        signature, shorter = shorter, re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", shorter)
    return re.findall(r"(\w+):", signature)


def source_of(value: Any) -> Any:
    """What one of the DSL's tensors was made of. Any other value is its own source."""
    return getattr(value, "__dict__", {}).get("fkverify_source", value)


def _setting(name: str, value: Callable[[], Any]) -> property:
    """What the program sets meanwhile takes effect afterwards."""
    return property(lambda settings: value(), lambda settings, given: vars(settings).update({name: given}))


def _making(real: Callable[..., None], function: Any, *args: Any, **kwargs: Any) -> None:
    real(cute_functions.mark(function), *args, **kwargs)


def _remembering_lines(ops: ModuleType) -> contextlib.AbstractContextManager[None]:
    """For each operation, the DSL walks its caller's bytecode from the start to find the line: a third of a compile."""
    known: dict[tuple[int, int], tuple[CodeType, Any]] = {}  # the code is kept, so that no other gets its id

    def remembering(real: Callable[[FrameType], Any], frame: FrameType) -> Any:
        if (key := (id(frame.f_code), frame.f_lasti)) not in known:
            known[key] = frame.f_code, real(frame)
        return known[key][1]

    name = "_fast_frameinfo"
    return importing.wrapped(ops, name, remembering) if hasattr(ops, name) else contextlib.nullcontext()


@contextlib.contextmanager
def for_emulation(builds: CuteBuilds, cutlass: ModuleType) -> Iterator[None]:
    def module(name: str) -> Any:
        return importlib.import_module(f"cutlass.{name}")

    def hashing(real: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        return f"{real(*args, **kwargs)}_emulated_{builds.target()}"

    def tracing(real: Callable[..., Any], dsl: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = list(function.__code__.co_varnames[: function.__code__.co_argcount])
        return builds.call(functools.partial(real, dsl, function), names, False, args, kwargs)

    def importing_tensor(real: Callable[..., None], own: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
        real(own, builds.capsule(tensor, kwargs.get("enable_tvm_ffi", False)), *args, **kwargs)
        own.fkverify_source = tensor

    def creating_ffi(real: Callable[[Any], Any], compiled: Any) -> Any:
        function = real(compiled)
        return function and builds.ffi_function(function, cute_functions.parameter_names(compiled))

    def loading(real: Callable[..., Any], binary: Any, name: str) -> Any:
        function, code = real(binary, name), vars(binary).get("fkverify_code", b"")
        if builds.symbol_for("_cudaLibraryLoadData").encode() not in code:
            return builds.refuse()
        return builds.ffi_function(function, _parameter_names(code)) if binary.enable_tvm_ffi else function

    def opening(real: Callable[..., None], binary: Any, file_path: str, *args: Any, **kwargs: Any) -> None:
        builds.target()
        real(binary, file_path, *args, **kwargs)
        binary.fkverify_code = Path(file_path).read_bytes()

    def ffi_patches(provider: ModuleType) -> contextlib.AbstractContextManager[None]:
        return importing.wrapped(provider.TVMFFIJitCompiledFunctionBase, "_create_tvm_ffi_function", creating_ffi)

    settings, dsl = module("base_dsl.env_manager").EnvironmentVarManager, module("base_dsl.dsl").BaseDSL
    binary = module("base_dsl.export.external_binary_module").ExternalBinaryModule
    with (
        mock.patch.object(settings, "arch", _setting("_arch", builds.target)),
        mock.patch.object(settings, "lineinfo", _setting("lineinfo", lambda: True), create=True),
        importing.wrapped(dsl, "get_module_hash", hashing),
        importing.wrapped(dsl, "_func", tracing),
        importing.wrapped(module("base_dsl.compiler").Compiler, "compile", functools.partial(_compiling, builds)),
        importing.wrapped(module("base_dsl.jit_executor").JitCompiledFunction, "__init__", _making),
        importing.wrapped(module("cute.runtime")._Tensor, "__init__", importing_tensor),
        importing.wrapped(binary, "__init__", opening),
        importing.wrapped(binary, "__getattr__", loading),
        importing.once_imported("cutlass.cutlass_dsl.tvm_ffi_provider", ffi_patches),
        importing.once_imported("cutlass._mlir_helpers.op", _remembering_lines),
        cute_functions.dispatching(cutlass),
    ):
        yield


def without_a_probe_kernel(handle: int, hardware_info: ModuleType) -> contextlib.AbstractContextManager[Any]:
    """`HardwareInfo` asks about an empty kernel, which it would load as a cubin and keep for the process."""
    return mock.patch.object(hardware_info.HardwareInfo, "_get_device_function", lambda info: handle)
