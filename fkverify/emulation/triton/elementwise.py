"""The operations of Triton's IR that run on the PTX machine, one thread for each element."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, Function, expand, flat, held, stored
from fkverify.emulation.ir.ttir import Operation, Type
from fkverify.emulation.ptx.mapping import INDEX, Mapped
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import lowering
from fkverify.records import architectures

_REGISTER_BYTES = 4  # narrower elements of a pack share a register
_CONSTRAINTS = {"b": "pred", "c": "b16", "h": "b16", "r": "b32", "f": "b32", "l": "b64", "d": "b64"}
# The first compute capability to have each of these types.
_CAPABILITIES = {(10, 0): re.compile(r"\.(e2m1|e2m3|e3m2|ue8m0)x"), (8, 9): re.compile(r"\.(e4m3|e5m2)x")}
# Instructions that need the kernel's own memory, or its own threads.
_NOT_ELEMENTWISE = re.compile(
    r"(?:^|[\s;{])((?:ld|st|atom|red|cp|shfl|vote|match|redux|elect|mma|wgmma|mbarrier|tcgen05)\.[\w.:]*)"
    r"|(%(?:n?(?:tid|ctaid|smid|warpid|cluster)|lane|clock|global|grid|envreg|pm\d|\w*smem)[\w.]*)"
)
_ORDERING = re.compile(r"(?<![\w.])(?:@\S+\s+)?(?:griddepcontrol|fence|membar|bar|barrier)\b[^;]*;")


def _stored(x: Array, element: str, shape: tuple[int, ...]) -> Array:
    return flat(x, shape).astype(stored(element), copy=False)


@cache
def _compiled(operation: str, operands: tuple[str, ...], result: str, arch: str, fuses: bool) -> Function:
    """Triton's kernel is for one element. Each thread moves its pointers on to its own."""
    dtypes = [stored(element) for element in (result, *operands)]

    def moved_on(load: re.Match[str]) -> str:
        size = dtypes[int(load[2])].itemsize if int(load[2]) < len(dtypes) else 0
        return f"{load[0]} {{ {INDEX} mad.wide.u32 {load[1]}, index, {size}, {load[1]}; }}"

    text = lowering.ptx_of(operation, operands, result, arch, fuses).replace("%tid.x", "0")
    text = re.sub(rf"ld\.param\S*\s+(%\w+), \[{lowering.KERNEL}_param_(\d+)\];", moved_on, text)
    mapped = Mapped(text, lowering.KERNEL, dtypes[:1], fuses)

    def run(*args: Array) -> Array:
        whole = np.broadcast(*args)
        (values,) = mapped(
            whole.size, [_stored(x, element, whole.shape) for x, element in zip(args, operands, strict=True)]
        )
        return values.astype(held(result), copy=False).reshape(whole.shape)

    return run


def compiled(op: Operation, arch: str, fuses: bool) -> Function:
    """The operation as the installed Triton compiles it for that GPU."""
    elements = [kind.element for kind in op.types]
    operands = elements[:-1] if len(elements) > 1 else elements * len(op.operands)
    return _compiled(op.on_scalars(), tuple(operands), elements[-1], arch, fuses)


def _register_dtype(kind: Type, pack: int) -> np.dtype[np.generic]:
    size = stored(kind.element).itemsize
    return np.dtype(f"u{size * min(pack, max(1, _REGISTER_BYTES // size))}")


def _register_dtypes(kinds: list[Type], pack: int) -> Iterator[np.dtype[np.generic]]:
    for kind in kinds:
        dtype = _register_dtype(kind, pack)
        yield from [dtype] * (pack * stored(kind.element).itemsize // dtype.itemsize)


def _registers(x: Array, kind: Type, pack: int) -> Iterator[Array]:
    """A tensor's elements as inline PTX's registers. Each thread gets `pack` neighbouring elements."""
    packs = np.resize(x, x.size + -x.size % pack).view(_register_dtype(kind, pack))
    return iter(np.ascontiguousarray(packs.reshape(-(-x.size // pack), -1).T))


def _require_on(arch: str, source: str) -> None:
    gpu = architectures.load(arch)
    if gpu.is_amd:
        raise EmulationUnsupported(f"emulation lacks inline assembly for {arch}: `{source.strip()}`")
    for (major, minor), types in _CAPABILITIES.items():
        if gpu.capability < (major, minor) and (match := types.search(source)):
            raise EmulationUnsupported(f"PTX has no {match[1]} on {arch}: it needs sm_{major}{minor}")
    if match := _NOT_ELEMENTWISE.search(re.sub(r"//.*", "", source)):
        raise EmulationUnsupported(
            f"emulation lacks the PTX {'instruction' if match[1] else 'register'} `{match[1] or match[2]}`"
        )


@cache
def _around(source: str, constraints: str, dtypes: tuple[np.dtype[np.generic], ...], outputs: int) -> Mapped:
    """A kernel that loads the assembly's inputs, and stores its outputs."""
    letters = [text.strip("=&") for text in constraints.split(",")]
    names = [
        f"%operand{int(letter) if letter.isdigit() else at}" for at, letter in enumerate(letters)
    ]  # or an output's
    before, after = [".reg .b64 place; .reg .b16 truth;", INDEX], []
    for at, (letter, name, dtype) in enumerate(zip(letters, names, dtypes, strict=False)):
        kind = _CONSTRAINTS.get(letter, "b64")
        before.insert(0, f".reg .{kind} {name};" * (not letter.isdigit()))
        place = f"ld.param.b64 place, [array{at}]; mad.wide.u32 place, index, {dtype.itemsize}, place;"
        held_in, moved = "truth" if kind == "pred" else name, f"global.u{8 * dtype.itemsize}"
        if at < outputs:
            after += [place, f"selp.b16 truth, 1, 0, {name};" * (kind == "pred"), f"st.{moved} [place], {held_in};"]
        else:
            before += [place, f"ld.{moved} {held_in}, [place];", f"setp.ne.b16 {name}, truth, 0;" * (kind == "pred")]
    operand = r"\$(\d+)|\$\{(\d+)(?::\w+)?\}"
    body = re.sub(operand, lambda match: names[int(match[1] or match[2])], source.replace("${:uid}", ""))
    parameters = ", ".join(f".param .b64 array{at}" for at in range(len(dtypes)))
    text = f".entry inline({parameters}) {{ {' '.join(before)} {{\n{_ORDERING.sub('', body)}\n; }} {' '.join(after)} }}"
    return Mapped(text, "inline", list(dtypes[:outputs]), contracts=False)


def inline(op: Operation, arch: str) -> Callable[..., list[Array]]:
    _require_on(arch, op.string)
    pack, sources, results = (
        int(op.attribute("packed_element")),
        op.types[: len(op.operands)],
        op.types[len(op.operands) :],
    )
    outputs = list(_register_dtypes(results, pack))
    mapped = _around(op.string, op.attribute("constraints"), (*outputs, *_register_dtypes(sources, pack)), len(outputs))

    def run(*args: Array) -> list[Array]:
        if pack > 1:
            args = tuple(map(expand, args, sources))
        whole = np.broadcast(*args, np.empty((1,) * (len(results[0].shape) + 1)))
        values = [_stored(x, kind.element, whole.shape) for x, kind in zip(args, sources, strict=True)]
        if pack > 1:
            values = [
                register for x, kind in zip(values, sources, strict=True) for register in _registers(x, kind, pack)
            ]
        registers, tensors = iter(mapped(-(-whole.size // pack), values)), []
        for kind in results:
            elements = (
                np.stack([next(registers) for _ in _register_dtypes([kind], pack)], 1)
                .ravel()
                .view(stored(kind.element))
            )
            tensors.append(elements[: whole.size].astype(held(kind.element), copy=False).reshape(whole.shape))
        return tensors

    return run
