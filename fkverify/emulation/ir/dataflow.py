"""Follows fp64 values through a kernel's IR, to where they first meet its data."""

from __future__ import annotations

from fkverify.emulation.ir.ttir import Module, Operation, entry, walk

Frames = list[tuple[str, int]]
_ONLY_MOVES = ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "arith.constant", "arith.truncf")


def _is_wide(op: Operation) -> bool:
    return any(kind.element == "f64" for kind in op.types)


def computes_in_fp64(module: Module) -> bool:
    """Whether fp64 is used for anything but being converted."""
    return any(_is_wide(op) and op.name not in _ONLY_MOVES for op in module.operations())


def first_written_fp64(module: Module) -> Frames | None:
    """Where the source first has fp64, be it in a scalar or in inline PTX."""
    for op in module.operations():
        in_ptx = op.name == "tt.elementwise_inline_asm" and ".f64" in op.string
        if in_ptx or (_is_wide(op) and op.name not in _ONLY_MOVES):
            return module.source_lines(op)
    return None


def _uniform(module: Module) -> set[int]:
    """The operations whose result follows from the launch's arguments alone, whatever the program or the element."""
    body = module.functions[module.kernel]
    values, operations = set(entry(body).parameters), set()
    for op in walk(body):
        varies = op.regions or op.name in ("tt.get_program_id", "tt.make_range", "tt.call")
        if not varies and values.issuperset(op.operands):
            values.update(op.results)
            operations.add(id(op))
        else:
            values.difference_update([*op.results, *op.bound])  # names are reused in sibling regions
    return operations


def first_wide_data(module: Module) -> Frames | None:
    """Where the kernel first does fp64 arithmetic on its data, and not just on scalars."""
    uniform = _uniform(module)
    for op in module.operations():
        if _is_wide(op) and id(op) not in uniform and op.name not in (*_ONLY_MOVES, "arith.extf", "scf.yield"):
            return module.source_lines(op)
    return None


def widening_sites(module: Module, names: list[str]) -> dict[str, Frames]:
    """The first place where each fp64 scalar parameter widens data. `names` are theirs, in order."""
    body = module.functions[module.kernel]
    wide = [
        value
        for value, kind in zip(entry(body).parameters, module.parameter_types, strict=True)
        if kind.element == "f64"
    ]
    origins = {value: {name} for value, name in zip(wide, names, strict=True)}
    uniform, sites = _uniform(module), dict[str, Frames]()
    for op in walk(body):
        reaching = {name for operand in op.operands for name in origins.get(operand, ())}
        still_wide = id(op) in uniform and op.types and op.types[-1].element == "f64" and op.name != "arith.cmpf"
        origins |= dict.fromkeys(op.results, reaching if still_wide else set())
        for name in sorted(reaching) if id(op) not in uniform else ():
            sites.setdefault(name, module.source_lines(op))
    return sites


def tf32_products(module: Module) -> list[Frames]:
    """The matrix products that cut fp32 operands to TF32."""
    return [
        module.source_lines(op)
        for op in module.operations()
        if op.name == "tt.dot" and op.types[0].element == "f32" and op.attribute("inputPrecision", "ieee") == "tf32"
    ]
