"""Leads native code's calls of CUDA to `api`.

A build for emulation calls small C functions in place of CUDA's, and they all call one function in Python. Their
names are not CUDA's, or are hidden, so the real runtime may be loaded in the same process.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from fkverify.emulation.core import cache
from fkverify.emulation.runtime import api, calls, compilers, modules
from fkverify.errors import LaunchRefused

PREFIX = "fkverify_"
# Every argument of CUDA's functions travels in integer registers or on the stack, so each is passed on as a word.
_MOST_WORDS = 16
_WORDS = [f"word{at}" for at in range(_MOST_WORDS)]
_Hook = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_ulong))
_CORE = """
int fkverify_is_emulating;
long (*fkverify_hook)(const char *, long *);
long built_for_fkverify_emulation(const char *name, long *words) {
    return fkverify_hook ? fkverify_hook(name, words) : 0;
}
"""


def forwarders(symbols: Iterable[str], prefix: str = "") -> str:
    """C source that defines these functions. Without a prefix, only the library that it is linked into sees them."""
    parameters = ", ".join(f"long {word}" for word in _WORDS)
    visibility = "" if prefix else '__attribute__((visibility("hidden"))) '
    return "long built_for_fkverify_emulation(const char *, long *);\n" + "".join(
        f"{visibility}long {prefix}{symbol}({parameters}) {{\n"
        f"    long words[] = {{{', '.join(_WORDS)}}};\n"
        f'    return built_for_fkverify_emulation("{symbol}", words);\n}}\n'
        for symbol in symbols
    )


def _run(function: api.ApiFunction, words: Sequence[int]) -> int:
    count = len(function.gives)
    given = [
        ctypes.c_int(words[count + at]).value if kind == "i" else words[count + at]
        for at, kind in enumerate(function.takes)
    ]
    results = function.run(*given)
    for at, format in enumerate(function.gives):
        api.write(words[at], format, results[at] if count > 1 else results)
    return results if function.returns_itself else api.SUCCESS


def _answer(name: str, words: Sequence[int]) -> int:
    """Answers one call of CUDA.

    After a fault it goes on saying that all is well: host code often ends the process at CUDA's first error.
    """
    call, function = calls.current(), api.FUNCTIONS.get(name)
    was_in_cuda, call.is_in_cuda = call.is_in_cuda, True
    try:
        if function is None:
            calls.lack(f"`{modules.demangled(name)}`")
        return api.SUCCESS if function.is_work and call.error else _run(function, words)
    except api.CudaError as error:
        return error.code
    except LaunchRefused as refusal:
        call.refusal, call.is_refusal_fetched = refusal, False
        return api.INVALID_CONFIGURATION
    except BaseException as error:
        call.error = call.error or error
        for at, format in enumerate(function.gives if function else ""):
            ctypes.memset(words[at], 0, struct.calcsize(format))
        return api.SUCCESS
    finally:
        call.is_in_cuda = was_in_cuda


@_Hook
def _hook(symbol: bytes, words: Any) -> int:
    return _answer(api.plain_name(symbol.decode()), words)


_loaded: list[ctypes.CDLL] = []


def load() -> None:
    """Loads the library that every build for emulation needs. It has each function of `api`, after `PREFIX`."""
    if not _loaded:
        source = _CORE + forwarders(api.FUNCTIONS, PREFIX)
        path = cache.folder("runtime", f"{cache.digest(source)}.so")
        _loaded.append(library := ctypes.CDLL(str(compilers.from_c(source, path, "-shared")), ctypes.RTLD_GLOBAL))
        hook = ctypes.c_void_p.in_dll(library, "fkverify_hook")
        hook.value = ctypes.cast(_hook, ctypes.c_void_p).value
        atexit.register(setattr, hook, "value", None)  # native destructors run after Python has gone
        tell_whether_emulating()


def tell_whether_emulating() -> None:
    for library in _loaded:
        ctypes.c_int.in_dll(library, "fkverify_is_emulating").value = calls.is_emulating()


@functools.cache
def _pointer_to(name: str) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_ulong] * _MOST_WORDS)(lambda *words: _answer(name, words))


def _find_entry_point(symbol: int, pointer: int, status: int) -> None:
    function = _pointer_to(api.plain_name(api.text_at(symbol)))
    api.write(pointer, "Q", ctypes.cast(function, ctypes.c_void_p).value)
    api.write(status, "i", api.SUCCESS)


api.provides("cudaGetDriverEntryPoint", "qqqq")(
    lambda symbol, pointer, flags, status: _find_entry_point(symbol, pointer, status)
)
api.provides("cudaGetDriverEntryPointByVersion cuGetProcAddress", "qqiqq")(
    lambda symbol, pointer, version, flags, status: _find_entry_point(symbol, pointer, status)
)
