"""Loads, stores, atomic operations, `cp.async`, fences and addresses. The manual's sections 9.7.9 and 9.7.13."""

from __future__ import annotations

from fkverify.emulation.ir import ptx
from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.assembling import Address, Assembler
from fkverify.emulation.ptx.engine.state import RANK_BITS, WINDOW_BITS, Do, Fence, Is, StateSpace
from fkverify.emulation.ptx.opcodes import Opcode, bits_of, is_float
from fkverify.emulation.ptx.steps import ParameterField, Register, RegisterValue, Word

SPACES = {
    "global": StateSpace.GLOBAL,
    "local": StateSpace.LOCAL,
    "shared::cluster": StateSpace.CLUSTER,
    **dict.fromkeys(("shared", "shared::cta"), StateSpace.SHARED),
    **dict.fromkeys(("const", "param", "param::entry", "param::func"), StateSpace.CONSTANT),
}
SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_CACHING = ("ca", "cg", "cs", "lu", "wb", "wt", "nc", "weak", "mmio", "unified", "L2::cache_hint")


def space_of(op: Opcode) -> StateSpace:
    return SPACES.get(op.which(*SPACES), StateSpace.GENERIC)


def _ordering(op: Opcode) -> int:
    op.has(*_CACHING)
    order = op.which(*ORDERS)
    flags = Is.STRONG * bool(order or op.has("cv")) | Is.RELEASE * (order in ("release", "acq_rel"))
    flags |= Is.NON_COHERENT * op.has("nc")
    return flags | (Is.STRONG | Is.VOLATILE) * op.has("volatile") | Is.BLOCK_SCOPE * (op.which(*SCOPES) == "cta")


def _words(value: RegisterValue, kind: str) -> list[Word]:
    """The words that hold a vector's elements."""
    return [word for piece in value.pieces for word in piece.words[: -(-bits_of(kind) // 32)]]


def access(out: Assembler, do: Do, address: Address, value: RegisterValue, kind: str, flags: int = 0) -> None:
    """Emits a load or a store of a vector."""
    words = _words(value, kind)
    out.emit(
        do,
        words=[*address.words, *words],
        results=words if do == Do.LOAD else (),
        number=address.offset,
        space=address.space,
        size=min(4, bits_of(kind) // 8),
        count=len(words),
        flags=flags,
    )


def _vector(out: Assembler, op: Opcode, text: str) -> tuple[RegisterValue, str]:
    """A vector's registers, with the type of each register.

    Without `.vN`, registers in braces are the parts of one value.
    """
    count = len(ptx.items(text))
    kind = op.type if op.numbers(r"v(\d)") or count == 1 else f"b{bits_of(op.type) // count}"
    return out.value(text, kind), kind


@table.lowers("ld", "ldu")
def _load(out: Assembler, op: Opcode, result: str, place: str, *cache_policy: str) -> None:
    (goal, kind), space, flags = _vector(out, op, result), space_of(op), _ordering(op)
    size, symbol = bits_of(kind) // 8, out.symbol_in(place)
    # A wider register gets its upper bits from a conversion.
    extends = [piece.bits > 8 * size and (kind[0] == "s" or piece.bits > 32) for piece in goal.pieces]
    loaded = [Register(8 * size) if wider else piece for piece, wider in zip(goal.pieces, extends, strict=True)]
    if symbol and symbol[0].is_parameter:  # each is a constant of the launch
        for at, piece in enumerate(loaded):
            field = out.constant(ParameterField(symbol[0].address + symbol[1] + at * size, size), 8 * size)
            out.compute(f"mov.b{max(32, 8 * size)}", RegisterValue((piece,)), RegisterValue((field,)))
    else:
        access(out, Do.LOAD, out.address(place, space), RegisterValue(tuple(loaded)), kind, flags)
    for piece, narrow in zip(goal.pieces, loaded, strict=True):
        if piece is not narrow:
            sign = "s" if kind[0] == "s" else "u"
            out.compute(f"cvt.{sign}{piece.bits}.{sign}{8 * size}", RegisterValue((piece,)), RegisterValue((narrow,)))


@table.lowers("st")
def _store(out: Assembler, op: Opcode, place: str, source: str, *cache_policy: str) -> None:
    access(out, Do.STORE, out.address(place, space_of(op)), *_vector(out, op, source), _ordering(op))


def _update(op: Opcode, space: StateSpace) -> str:
    """The instruction on registers that gives an atomic operation's new value."""
    op.require(name := op.which("add", "and", "or", "xor", "min", "max", "inc", "dec", "cas", "exch"))
    op.has("noftz")
    if name == "exch":
        return f"selp.{op.type}"
    flushes = (name, op.type) == ("add", "f32") and space not in (StateSpace.SHARED, StateSpace.CLUSTER)
    return f"{name}{'.rn' * (is_float(op.type) and name == 'add')}{'.ftz' * flushes}.{op.type}"


def atomic(out: Assembler, op: Opcode, result: str | None, address: Address, operands: list[str], flags: int) -> None:
    """A vector is updated an element at a time."""
    opcode, bits = _update(op, address.space), bits_of(op.type)
    op.numbers(r"v(\d)")
    sources = [out.value(text, op.type) for text in operands[: 2 if "cas" in opcode else 1]]
    goals = out.value(result, op.type).pieces if result else ()
    for at in range(len(sources[0].pieces)):
        new, old = out.temporary(bits), out.temporary(bits)
        given = [RegisterValue((source.pieces[at],)) for source in sources]
        step = out.compute(opcode, new, old, *given, *[0] * opcode.startswith("selp"))
        step.do, step.words, step.results = Do.ATOMIC, [*address.words, *step.words], [*new.words, *old.words]
        step.number, step.space, step.flags = address.offset + at * bits // 8, address.space, flags
        step.size, step.count = min(4, bits // 8), len(new.words)
        if goals:
            out.compute(f"mov.b{bits}", RegisterValue((goals[at],)), old)


@table.lowers("atom", "red")
def _atomic(out: Assembler, op: Opcode, *operands: str) -> None:
    result, (place, *sources) = operands[0] if op.name == "atom" else None, operands[op.name == "atom" :]
    is_observed = result and any(item != "_" and out.is_read(item) for item in ptx.items(result))
    flags = _ordering(op) | Is.STRONG | Is.UNOBSERVED * (not is_observed)
    atomic(out, op, result, out.address(place, space_of(op)), sources, flags)


def _whole(out: Assembler, place: str, space: StateSpace) -> list[Word]:
    """The words of an address, with its offset added."""
    words, offset, _ = out.address(place, space)
    if not offset:
        return words
    bits = max(32, words[0][0].bits)
    out.compute(f"add.s{bits}", total := out.temporary(bits), RegisterValue((words[0][0],)), offset)
    return [*total.words, words[1]][:2]


@table.lowers("cp.async")
def _copy(out: Assembler, op: Opcode, goal: str, source: str, size: str, *rest: str) -> None:
    op.has(*SPACES, *_CACHING)
    count = out.value(rest[0] if len(rest) > op.has("L2::cache_hint") else size)
    if count.pieces[0].bits == 1:  # a predicate, which says to read nothing
        out.compute("selp.b32", chosen := out.temporary(), 0, size, count)
        count = chosen
    words = [*_whole(out, goal, StateSpace.SHARED), *_whole(out, source, StateSpace.GLOBAL), count.words[0]]
    out.emit(Do.COPY, words=words, size=int(size, 0))


@table.lowers("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _copy_groups(out: Assembler, op: Opcode, pending: str = "0") -> None:
    if op.name != "cp.async.wait_group":
        out.emit(Do.COMMIT_COPIES)
    if op.name != "cp.async.commit_group":
        out.emit(Do.WAIT_FOR_COPIES, number=int(pending, 0))


@table.lowers("fence", "membar")
def _fence(out: Assembler, op: Opcode, *operands: str) -> None:
    words = op.text.split(".")
    op.has(*words)
    if "proxy" in words:
        if any(word.startswith("async") for word in words):
            shared, tensors = 1 << Fence.SHARED_PROXY, 1 << Fence.GLOBAL_PROXY
            covered = {StateSpace.GENERIC: shared | tensors, StateSpace.GLOBAL: tensors}.get(space_of(op), shared)
            out.emit(Do.FENCE, flags=Is.ASYNC_PROXY, number=covered)
    elif "acquire" not in words:  # a strong read acquires by itself here
        out.emit(Do.FENCE, flags=Is.BLOCK_SCOPE * ("cta" in words))


def _window(op: Opcode) -> int:
    space = space_of(op)
    op.require(space != StateSpace.GENERIC)
    return StateSpace.CLUSTER if space == StateSpace.SHARED else space


@table.lowers("cvta")
def _convert_address(out: Assembler, op: Opcode, result: str, source: str) -> None:
    window = _window(op)
    op.require(op.type == "u64")
    if op.has("to"):
        out.compute("and.b64", result, source, (1 << WINDOW_BITS) - 1 if window else -1)
    else:
        out.compute("add.u64", result, source, window << WINDOW_BITS)


@table.lowers("isspacep")
def _is_in_space(out: Assembler, op: Opcode, result: str, address: str) -> None:
    out.compute("shr.u64", window := out.temporary(64), address, WINDOW_BITS)
    out.compute("setp.eq.u64", result, window, _window(op))
    if space_of(op) == StateSpace.SHARED:
        out.compute("bfe.u32", rank := out.temporary(), address, RANK_BITS, 8)
        out.compute("setp.eq.and.u32", result, rank, "%cluster_ctarank", result)


@table.lowers("mapa")
def _in_other_block(out: Assembler, op: Opcode, result: str, address: str, rank: str) -> None:
    op.has("shared::cluster")
    out.compute(f"cvt.{op.type}.u32", wide := out.temporary(bits_of(op.type)), rank)
    out.compute(f"bfi.b{bits_of(op.type)}", result, wide, address, RANK_BITS, 8)


@table.lowers("getctarank")
def _rank_of(out: Assembler, op: Opcode, result: str, address: str) -> None:
    op.has("shared::cluster")
    out.compute("bfe.u32", result, address, RANK_BITS, 8)
