"""The operations of Triton's IR that are run as PTX, one thread for each element."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, Function, expand, flat, held, stored
from fkverify.emulation.ir import ptx
from fkverify.emulation.ir.ttir import Operation, Type
from fkverify.emulation.ptx import kinds
from fkverify.emulation.ptx.threads import Program, word
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import lowering
from fkverify.records import architectures

_REGISTER_BYTES = 4  # narrower elements of a pack share a register
_ADDRESS_BITS = 32  # the n-th pointer that a compiled operation gets is n << _ADDRESS_BITS
# The first compute capability to have each of these types.
_CAPABILITIES = {(10, 0): re.compile(r"\.(e2m1|e2m3|e3m2|ue8m0)x"), (8, 9): re.compile(r"\.(e4m3|e5m2)x")}


def _stored(x: Array, element: str, shape: tuple[int, ...]) -> Array:
    return flat(x, shape).astype(stored(element), copy=False)


def _held(register: Array, element: str) -> Array:
    dtype = stored(element)
    return kinds.as_bits(register, dtype.itemsize).view(dtype).astype(held(element), copy=False)


@cache
def _compiled(operation: str, operands: tuple[str, ...], result: str, arch: str, fuses: bool) -> Function:
    module = ptx.parse(lowering.ptx_of(operation, operands, result, arch, fuses))
    routine = module.routines[lowering.KERNEL]
    program = Program(routine, module)
    addresses = [number << _ADDRESS_BITS for number in range(1, len(routine.parameters) + 1)]
    given = {f"{name}+0": np.array([address]) for name, address in zip(routine.parameters, addresses, strict=True)}
    given["%tid.x"] = np.zeros(1, np.uint32)
    output, *inputs = map(word, addresses[: len(operands) + 1])

    def run(*args: Array) -> Array:
        whole = np.broadcast(*args)
        values = (_stored(x, element, whole.shape) for x, element in zip(args, operands, strict=True))
        (register,) = program.run(whole.size, given | dict(zip(inputs, values, strict=True)), [output])
        return flat(_held(register, result), (whole.size,)).reshape(whole.shape)

    return run


def compiled(op: Operation, arch: str, fuses: bool) -> Function:
    """The operation as the installed Triton compiles it for that GPU."""
    elements = [kind.element for kind in op.types]
    operands = elements[:-1] if len(elements) > 1 else elements * len(op.operands)
    return _compiled(op.on_scalars(), tuple(operands), elements[-1], arch, fuses)


def _per_register(kind: Type, pack: int) -> int:
    return min(pack, max(1, _REGISTER_BYTES // stored(kind.element).itemsize))


def _registers(x: Array, kind: Type, pack: int) -> Iterator[Array]:
    """Each thread gets `pack` neighbouring elements."""
    packs = np.resize(x, x.size + -x.size % pack).view(f"u{x.itemsize * _per_register(kind, pack)}")
    return iter(np.ascontiguousarray(packs.reshape(-(-x.size // pack), -1).T))


def _require_on(arch: str, source: str) -> None:
    gpu = architectures.load(arch)
    if gpu.is_amd:
        raise EmulationUnsupported(f"emulation lacks inline assembly for {arch}: `{source.strip()}`")
    for (major, minor), types in _CAPABILITIES.items():
        if gpu.capability < (major, minor) and (match := types.search(source)):
            raise EmulationUnsupported(f"PTX has no {match[1]} on {arch}: it needs sm_{major}{minor}")


def inline(op: Operation, arch: str) -> Callable[..., list[Array]]:
    _require_on(arch, op.string)
    program = Program(ptx.parse_routine(re.sub(r"\$\{(\d+)(:\w+)?\}", r"$\1", op.string).replace("${:uid}", "")))
    pack, sources, results = (
        int(op.attribute("packed_element")),
        op.types[: len(op.operands)],
        op.types[len(op.operands) :],
    )
    counts = [pack // _per_register(kind, pack) for kind in results]
    outputs = [f"${number}" for number in range(sum(counts))]
    # An input whose constraint is a number starts in that output's register.
    constraints = op.attribute("constraints").split(",")[len(outputs) :]
    names = [[f"${at}", *([f"${text}"] if text.isdigit() else [])] for at, text in enumerate(constraints, len(outputs))]

    def run(*args: Array) -> list[Array]:
        if pack > 1:
            args = tuple(map(expand, args, sources))
        whole = np.broadcast(*args, np.empty((1,) * (len(results[0].shape) + 1)))
        threads = -(-whole.size // pack)
        values = [_stored(x, kind.element, whole.shape) for x, kind in zip(args, sources, strict=True)]
        if pack > 1:
            values = [
                register for x, kind in zip(values, sources, strict=True) for register in _registers(x, kind, pack)
            ]
        inputs = {name: value for aliases, value in zip(names, values, strict=False) for name in aliases}
        registers, tensors = iter(program.run(threads, inputs, outputs)), []
        for kind, count in zip(results, counts, strict=True):
            dtype = stored(kind.element)
            parts = [
                flat(kinds.as_bits(next(registers), dtype.itemsize * pack // count), (threads,)) for _ in range(count)
            ]
            elements = (np.stack(parts, 1).ravel() if count > 1 else parts[0]).view(dtype)
            tensors.append(elements[: whole.size].astype(held(kind.element), copy=False).reshape(whole.shape))
        return tensors

    return run
