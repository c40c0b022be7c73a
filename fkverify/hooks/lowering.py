"""Asks Triton's compiler how it lowers things: one operation to PTX, and a kernel's tensors to layouts."""

from __future__ import annotations

import hashlib
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import Language
from triton.runtime.cache import get_cache_manager

from fkverify.hooks import architecture
from fkverify.hooks.launches import FRONT_END, Specialised, backend_of

KERNEL = "one_operation"
VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
_END_OF_A_COLLECTIVE = re.compile(r"(?m)(^\s*tt\.(?:reduce|scan)\.return .*\n\s*\}\) : .*?)( loc\(.*)?$")
_ARGUMENT = re.compile(r"%[\w.$-]+: [\w!.<>]+")
_PLACE = "place of a collective"  # stands for a file's name in its location


def _lowered(ttir: str, target: Any, options: Any, *stages: str) -> str:
    """The text of the last stage's result. Kept in Triton's own cache."""
    identity = repr((triton.__version__, target, options, stages, ttir))
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    if stored := cache.get_file("lowered.txt"):
        return Path(stored).read_text()
    backend, context, passes = backend_of(target), ir.context(), dict[str, Callable[..., Any]]()
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(passes, options, Language.TRITON)
    with FRONT_END, tempfile.NamedTemporaryFile(suffix=".ttir") as file:
        Path(file.name).write_text(ttir)
        module = ir.parse_mlir_module(file.name, context)
        module.context = context
        for stage in stages:
            module = passes[stage](module, {})
        text = str(module)
    cache.put(text, "lowered.txt", binary=False)
    return text


def ptx_of(operation: str, operands: tuple[str, ...], result: str, arch: str, fuses: bool) -> str:
    """A kernel that applies an operation to `%0` and so on. It takes a pointer to the result, and then to each."""
    pointers = [f"%out: !tt.ptr<{result}>", *(f"%in{at}: !tt.ptr<{kind}>" for at, kind in enumerate(operands))]
    lines = [
        f"module {{ tt.func public @{KERNEL}({', '.join(pointers)}) {{",
        *(f"%{at} = tt.load %in{at} : !tt.ptr<{kind}>" for at, kind in enumerate(operands)),
        f"%result = {operation}",
        f"tt.store %out, %result : !tt.ptr<{result}>",
        "tt.return } }",
    ]
    target = architecture.load(arch).target
    options = backend_of(target).parse_options({"num_warps": 1, "enable_fp_fusion": fuses})
    return _lowered("\n".join(lines), target, options, "ttgir", "llir", "ptx")


def _alignments(kernel: Specialised) -> Iterator[int | None]:
    """What Triton knows each argument of the IR to be a multiple of. It gives None for a tensor descriptor."""

    def of(path: tuple[int, ...], kind: Any) -> Iterator[int | None]:
        if isinstance(kind, tuple):
            for index, item in enumerate(kind):
                yield from of((*path, index), item)
        elif kind != "constexpr":
            yield None if kind.startswith("tensordesc") else dict(kernel.hints.get(path, ())).get("tt.divisibility", 1)

    for index, kind in enumerate(kernel.signature.values()):
        yield from of((index,), kind)


def alignments(kernel: Specialised) -> tuple[int, ...]:
    """The IR has several arguments for a descriptor, so those after the first one are taken for unaligned."""
    return tuple(itertools.takewhile(bool, _alignments(kernel)))  # type: ignore[arg-type]


def collectives(kernel: Specialised, ttir: str, aligned: tuple[int, ...]) -> tuple[dict[int, str], str]:
    """The first operand's type for each reduction or scan that the compiler keeps, by its place; and the GPU IR."""
    places, multiples = itertools.count(), iter(aligned)

    def hinted(argument: re.Match[str]) -> str:
        return f"{argument[0]} {{tt.divisibility = {next(multiples, 1)} : i32}}"

    ttir = _END_OF_A_COLLECTIVE.sub(lambda end: f'{end[1]} loc("{_PLACE}":{next(places)}:0)', ttir)
    ttir = re.sub(r"tt\.func public .*", lambda header: _ARGUMENT.sub(hinted, header[0]), ttir, count=1)
    ttgir = _lowered(ttir, kernel.target, kernel.options, "ttgir")
    aliases = dict(re.findall(rf'(?m)^(#loc\d*) = loc\("{_PLACE}":(\d+)', ttgir))
    ends = re.findall(r"\}\) : \(tensor<(.*?)>(?:, tensor<.*)?\) -> .* loc\((#loc\d*)\)", ttgir)
    return {int(aliases[alias]): kind for kind, alias in ends if alias in aliases}, ttgir
