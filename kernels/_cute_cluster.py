"""Memory and meetings on Hopper, in PTX. An address in global memory is an Int64, and one in shared memory an Int32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Int32, Int64, cute

from fkverify.kernels._cute_formulas import WARP, Scalar, across_lanes, where
from fkverify.kernels._cute_math import ptx

WORD = 4  # bytes of an fp32 or an int32
REDUCTION_BYTES = WORD * WARP  # for each value of a `block_reduce`


def _effect(text: str, results: str, *operands: Any) -> Any:
    return ptx(text, results, *operands, ordered=True)


def _space(address: Any) -> str:
    return "global" if isinstance(address, Int64) else "shared"


def shared_memory() -> Int32:
    """The start of what the launch asked for."""
    return Int32(cute.arch.get_dyn_smem(Int32, 128).toint())


def load(address: Any, kind: str = "f", wanted: Any = True, size: int = WORD) -> Any:
    """`size` bytes as a value of one of `ptx`'s kinds, or 0 if they are not wanted."""
    register, width = ("b64", "b64") if kind == "l" else ("b32", f"b{8 * size}")
    text = f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.{register} $0, 0; @p ld.{_space(address)}.{width} $0, [$1]; }}"
    return _effect(text, kind, address, Int32(wanted))


def store(address: Any, value: Any, wanted: Any = True, size: int = WORD) -> None:
    text = f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p st.{_space(address)}.b{8 * size} [$0], $1; }}"
    _effect(text, "", address, value, Int32(wanted))


def load_vector(address: Int32) -> tuple[Any, ...]:
    return _effect("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "rrrr", address)


def store_vector(address: Int64, words: Sequence[Any], wanted: Any) -> None:
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.global.v4.b32 [$0], {$2, $3, $4, $5}; }"
    _effect(text, "", address, Int32(wanted), *words)


def expect(barrier: Int32, size: Int32) -> None:
    """One thread sets up an mbarrier that opens once `size` bytes have arrived."""
    text = (
        "mbarrier.init.shared::cta.b64 [$0], 1; mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1; "
        "fence.mbarrier_init.release.cluster;"
    )
    _effect(text, "", barrier, size)


def fetch(to: Int32, source: Int64, size: Int32, barrier: Int32) -> None:
    """One thread starts a copy of whole, aligned 16-byte vectors into shared memory."""
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    text = f"{{ .reg .pred p; setp.gt.s32 p, $2, 0; @p {copy} [$0], [$1], $2, [$3]; }}"
    _effect(text, "", to, source, size, barrier)


def send(to: Int32, barrier: Int32, rank: Int32, values: Sequence[Any]) -> None:
    """Writes pairs of values to the shared memory of a block of this cluster, and counts them on its barrier."""
    copy = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32"
    text = "{ .reg .b32 to, bar; mapa.shared::cluster.u32 to, $0, $2; mapa.shared::cluster.u32 bar, $1, $2; "
    text += "".join(f"{copy} [to + {WORD * at}], {{${at + 3}, ${at + 4}}}, [bar]; " for at in range(0, len(values), 2))
    _effect(text + "}", "", to, barrier, rank, *values)


def wait(barrier: Int32) -> None:
    test = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [$0], 0;"
    _effect(f"{{ .reg .pred p; WAIT: {test} @!p bra WAIT; }}", "", barrier)


def block_reduce(
    combine: Callable[[Any, Any], Scalar], values: Sequence[Scalar], neutral: float, scratch: Int32, most_warps: int
) -> list[Scalar]:
    """Every thread of the block gets the same bits. `scratch` cannot be used again."""
    thread, warps = cute.arch.thread_idx()[0], cute.arch.block_dim()[0] // WARP
    places = [scratch + at * REDUCTION_BYTES for at in range(len(values))]
    for place, value in zip(places, values, strict=True):
        store(place + WORD * (thread // WARP), across_lanes(combine, value).value, thread % WARP == 0)
    cute.arch.sync_threads()
    warp, results = thread % most_warps, []
    for place, value in zip(places, values, strict=True):
        theirs = Scalar(load(place + WORD * warp, "r" if isinstance(value.value, Int32) else "f", warp < warps))
        results.append(across_lanes(combine, where(warp < warps, theirs, neutral), most_warps))
    return results


def assert_on_device(condition: Any, message: str) -> None:
    """CUDA's own assertion, as torch and Triton raise it. The DSL's is a bare trap.

    `__assertfail` takes the message, a file, a line, a function, and the size of a character. The file and the function
    are the empty string at the message's end.
    """
    letters = ", ".join(map(str, [*message.encode(), 0]))
    parameters = [f".param .b{bits} a{at}" for at, bits in enumerate((64, 64, 32, 64, 64))]
    text = (
        f"{{ .extern .func __assertfail({', '.join(parameters)}); "
        f".global .b8 words[{len(message) + 1}] = {{{letters}}}; "
        ".reg .pred p; .reg .b64 at, empty; setp.ne.b32 p, $0, 0; @p bra FINE; "
        f"cvta.global.u64 at, words; add.u64 empty, at, {len(message)}; {{ {'; '.join(parameters)}; "
        "st.param.b64 [a0], at; st.param.b64 [a1], empty; st.param.b32 [a2], 0; st.param.b64 [a3], empty; "
        "st.param.b64 [a4], 1; call __assertfail, (a0, a1, a2, a3, a4); } FINE: }"
    )
    _effect(text, "", Int32(condition))
