"""Where a block's part of a row of logits lies, for the CuTe DSL kernel, and how its elements are read and written.

A part is whole 16-byte vectors. What lies before the first and after the last is *loose*, and so is the vector with the
target in it: the first block has a thread for each loose element, and the loops need neither a mask nor the target.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from fkverify.kernels._cute_cluster import load, load_vector, shared_memory, store
from fkverify.kernels._cute_formulas import Scalar
from fkverify.kernels._cute_math import ptx

PART_OFFSET = 1024  # bytes of shared memory before the part, for barriers and reductions


class Numbers(NamedTuple):
    """The kernels' integers. A tensor is its address, or 0 if it is absent."""

    logits: Any
    row_stride: Any
    step: Any
    targets: Any
    weights: Any
    state: Any
    rows: Any
    classes: Any
    ignore_index: Any
    reduces: Any
    mean: Any
    blocks: Any  # of a cluster
    threads: Any
    share: Any  # vectors a block
    loss: Any  # if absent, `state` has the rows' records already
    d_loss: Any
    d_loss_step: Any
    d_logits: Any
    out_row_stride: Any
    out_step: Any
    written_for: Any


class Variant(NamedTuple):
    """What is compiled in."""

    dtype: torch.dtype
    capped: bool
    smooth: bool
    weighs_smoothing: bool


class Format(NamedTuple):
    """How elements lie in a 32-bit word."""

    name: str
    size: int
    lowest_word: int  # -inf in each place

    def unpack(self, word: Int32) -> list[Scalar]:
        if self.name == "f16":
            text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
            return [*map(Scalar, ptx(text, "ff", word))]
        return [Scalar(each.bitcast(Float32)) for each in ([word] if self.size == 4 else [word << 16, word & -65536])]

    def pack(self, values: Sequence[Scalar]) -> list[Int32]:
        raw = [each.value for each in values]
        if self.size == 4:
            return [each.bitcast(Int32) for each in raw]
        pairs = (raw[at : at + 2] for at in range(0, len(raw), 2))
        return [ptx(f"cvt.rn.{self.name}x2.f32 $0, $1, $2;", "r", pair[-1], pair[0]) for pair in pairs]

    def larger(self, a: Int32, b: Int32) -> Int32:
        return ptx(f"max.{self.name}{'x2' * (self.size == 2)} $0, $1, $2;", "r", a, b)


_FORMATS = {
    torch.float32: Format("f32", 4, -0x00800000),
    torch.bfloat16: Format("bf16", 2, -0x007F0080),
    torch.float16: Format("f16", 2, -0x03FF0400),
}


def choose(condition: Any, yes: Any, no: Any) -> Int32:
    return Int32(cutlass.select_(condition, Int32(yes), Int32(no)))


class Part:
    def __init__(self, variant: Variant, a: Numbers, floats: Sequence[Float32], row: Int64, target: Int32) -> None:
        self.a, self.row, self.target, self.variant, self.format = a, row, target, variant, _FORMATS[variant.dtype]
        cap, inverse, *smoothing, self.z_scale = map(Scalar, floats)
        self.cap = (cap, inverse) if variant.capped else None
        self.smoothing: Sequence[Any] = smoothing if variant.smooth else (0.0, 1.0)
        self.thread, self.threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        self.rank, self.shared = cute.arch.block_idx_in_cluster(), shared_memory()
        self.size, self.width, classes = self.format.size, 16 // self.format.size, Int32(a.classes)
        self.source = a.logits + row * a.row_stride * self.size
        self.sink = a.d_logits + row * a.out_row_stride * self.size

        head = cutlass.min(choose(a.step == 1, (Int32(-self.source) & 15) // self.size, 0), classes)
        vectors = (classes - head) // self.width
        first = cutlass.min(self.rank * Int32(a.share), vectors)
        self.vectors, self.column = cutlass.min(Int32(a.share), vectors - first), head + first * self.width
        in_body = (target >= head) & (target < head + vectors * self.width)
        targets_vector = (target - head) // self.width
        self.skipped = choose(in_body, targets_vector - first, -1)

        # The head and the tail have two vectors' worth of threads, and the target's vector has the next.
        edge = choose(self.thread < head, self.thread, self.thread + vectors * self.width)
        place = self.thread - 2 * self.width
        self.loose_column = choose(place < 0, edge, head + targets_vector * self.width + place)
        is_needed = (place < 0) | (in_body & (place < self.width))
        self.has_loose = (self.rank == 0) & (self.loose_column < classes) & is_needed

    # The DSL carries an object through every branch that calls a method of it. This one never changes.
    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> "Part":
        return self

    def stored(self, column: Int32, wanted: Any = True) -> Int32:
        """A logit's bits, from global memory."""
        return load(self.source + column * self.a.step * self.size, "r", wanted, self.size)

    def logit(self, column: Int32, wanted: Any = True) -> Scalar:
        return self.format.unpack(self.stored(column, wanted))[0]

    def place(self, element: Int32) -> Int32:
        """In shared memory."""
        return self.shared + PART_OFFSET + self.size * element

    def words(self, vector: Int32) -> tuple[Int32, ...]:
        return load_vector(self.place(vector * self.width))

    def logits(self, vector: Int32) -> list[Scalar]:
        return [logit for word in self.words(vector) for logit in self.format.unpack(word)]

    def share(self, column: Int32) -> Any:
        """A class's share of the smoothing, or None."""
        if self.variant.weighs_smoothing:
            return self.smoothing[2] * Scalar(load(self.a.weights + 4 * Int64(column)))
        return self.smoothing[2] if self.variant.smooth else None

    def shares(self, vector: Int32) -> list[Any]:
        return [self.share(self.column + vector * self.width + at) for at in range(self.width)]

    def vector_sink(self) -> tuple[Int64, Any]:
        """Where the gradient of the first vector goes, and whether whole vectors can be written from there on."""
        first = self.sink + Int64(self.column) * self.size
        return first, (self.a.out_step == 1) & (Int32(first) & 15 == 0)

    def write(self, column: Int32, gradient: Scalar, wanted: Any = True) -> None:
        store(self.sink + column * self.a.out_step * self.size, self.format.pack([gradient])[0], wanted, self.size)
