"""Asks Triton's compiler how it lowers things: one operation to PTX, and a kernel's tensors to layouts."""

from __future__ import annotations

import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import Language

from fkverify.hooks import architecture
from fkverify.hooks.launches import FRONT_END, Specialised, backend_of, cached

KERNEL = "one_operation"
VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
_END_OF_A_COLLECTIVE = re.compile(r"(?m)(^\s*tt\.(?:reduce|scan)\.return .*\n\s*\}\) : .*?)( loc\(.*)?$")
_WHOLE_PRODUCT = re.compile(r"(?m)(^\s*\S+ = tt\.dot(?:_scaled)? .*?)( loc\(.*)?$")
# Its first operand, and after its body that operand's type.
_COMPILED_COLLECTIVE = r'"tt\.(?:reduce|scan)"\(([^,)]+)(?s:.*?)\}\) : \(tensor<(.*?)>(?:, tensor<.*)?\) -> .*'
_ARGUMENT = re.compile(r"%[\w.$-]+: [\w!.<>]+")
_COLLECTIVE, _PRODUCT = "place of a collective", "place of a product"  # each stands for a file's name in a location


def _lowered(ttir: str, target: Any, options: Any, *stages: str) -> str:
    """The text of the last stage's result. Kept in Triton's own cache."""
    return cached("lowered.txt", lambda: _lower(ttir, target, options, stages), target, options, stages, ttir)


def _lower(ttir: str, target: Any, options: Any, stages: tuple[str, ...]) -> str:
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
        return str(module)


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


class Decisions(NamedTuple):
    """Types are as the GPU IR writes them, such as "16x64xf32, #blocked"."""

    ttgir: str
    operands: dict[int, str]  # by a reduction's or scan's place among the kernel's: its first operand's type
    flattened: dict[int, str]  # likewise: the type of what was flattened to that operand, in any order
    runs: dict[int, int]  # by a product's place: how many neighbours along its sum a thread gives NVIDIA's tensor core


def _marked(ttir: str, ending: re.Pattern[str], name: str) -> str:
    """The IR with a location on each operation that ends so, since a location outlives the compiler's passes."""
    places = itertools.count()
    return ending.sub(lambda end: f'{end[1]} loc("{name}":{next(places)}:0)', ttir)


def _by_place(ttgir: str, name: str, pattern: str) -> dict[int, list[str]]:
    """The groups of `pattern`, which must end just before a location that `_marked` gave."""
    places = dict(re.findall(rf'(?m)^(#loc\d*) = loc\("{name}":(\d+)', ttgir))
    found = re.findall(rf"{pattern} loc\((#loc\d*)\)", ttgir)
    return {int(places[alias]): groups for *groups, alias in found if alias in places}


def decisions(kernel: Specialised, ttir: str, aligned: tuple[int, ...]) -> Decisions:
    """The compiler's decisions for the operations that it keeps."""
    multiples = iter(aligned)

    def hinted(argument: re.Match[str]) -> str:
        return f"{argument[0]} {{tt.divisibility = {next(multiples, 1)} : i32}}"

    ttir = _marked(_marked(ttir, _END_OF_A_COLLECTIVE, _COLLECTIVE), _WHOLE_PRODUCT, _PRODUCT)
    ttir = re.sub(r"tt\.func public .*", lambda header: _ARGUMENT.sub(hinted, header[0]), ttir, count=1)
    ttgir = _lowered(ttir, kernel.target, kernel.options, "ttgir")
    collectives = _by_place(ttgir, _COLLECTIVE, _COMPILED_COLLECTIVE)
    reordered = dict(re.findall(r"(%[\w.$-]+) = tt\.reshape \S+ allow_reorder.* : tensor<(.*?)> ->", ttgir))
    return Decisions(
        ttgir=ttgir,
        operands={place: kind for place, (_, kind) in collectives.items()},
        flattened={place: reordered[name] for place, (name, _) in collectives.items() if name in reordered},
        runs={place: int(run) for place, (run,) in _by_place(ttgir, _PRODUCT, r"= tt\.dot .*kWidth = (\d+).*").items()},
    )
