"""Where a block's part of a row of logits lies, for the CuTe DSL kernel, and how its elements are read and written.

A part is whole 16-byte vectors. What lies before the first and after the last is *loose*, and so is the vector with the
target in it: the first block has a thread for each loose element, and the loops need neither a mask nor the target.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from fkverify.kernels._cute_cluster import WORD, load, load_vector, shared_memory, store
from fkverify.kernels._cute_formulas import Scalar
from fkverify.kernels._cute_math import ptx
from fkverify.kernels._host import VECTOR_BYTES
from fkverify.kernels.cross_entropy._formulas import Cap, Smoothing

PART_OFFSET = 1024  # bytes of shared memory before the part, for barriers and reductions


class Arguments(NamedTuple):
    """The kernels' integers. A tensor is its address, or 0 if it is absent."""

    # Those that follow from the logits' layout and the options come first.
    row_stride: Any
    step: Any
    rows: Any
    classes: Any
    ignore_index: Any
    reduces: Any  # whether the rows' losses are added
    mean: Any
    blocks: Any  # of a cluster
    threads: Any  # of a block
    vectors_per_block: Any
    logits: Any
    targets: Any
    weights: Any
    state: Any
    loss: Any  # if absent, `state` has the rows' records already
    d_loss: Any
    d_loss_step: Any
    d_logits: Any
    out_row_stride: Any
    out_step: Any
    written_for: Any  # the upstream gradient for which `d_logits` is right already


class LossVariant(NamedTuple):
    """What is compiled in."""

    dtype: torch.dtype
    capped: bool
    smooth: bool
    weighs_smoothing: bool


class StorageFormat(NamedTuple):
    """How elements lie in a 32-bit word."""

    name: str
    size: int  # bytes
    lowest_word: int  # -inf in each place, as an int32

    def unpack(self, word: Int32) -> list[Scalar]:
        if self.name == "f16":
            text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
            return [*map(Scalar, ptx(text, "ff", word))]
        # A bf16 is the upper half of an fp32.
        words = [word] if self.size == WORD else [word << 16, word & ~0xFFFF]
        return [Scalar(bits.bitcast(Float32)) for bits in words]

    def pack(self, values: Sequence[Scalar]) -> list[Int32]:
        raw = [value.value for value in values]
        if self.size == WORD:
            return [value.bitcast(Int32) for value in raw]
        # The instruction takes the upper half first. A value on its own goes into both.
        pairs = (raw[at : at + 2] for at in range(0, len(raw), 2))
        return [ptx(f"cvt.rn.{self.name}x2.f32 $0, $1, $2;", "r", pair[-1], pair[0]) for pair in pairs]

    def larger(self, a: Int32, b: Int32) -> Int32:
        return ptx(f"max.{self.name}{'x2' * (self.size == 2)} $0, $1, $2;", "r", a, b)


_FORMATS = {
    torch.float32: StorageFormat("f32", size=4, lowest_word=0xFF800000 - 2**32),
    torch.bfloat16: StorageFormat("bf16", size=2, lowest_word=0xFF80FF80 - 2**32),
    torch.float16: StorageFormat("f16", size=2, lowest_word=0xFC00FC00 - 2**32),
}


def choose(condition: Any, yes: Any, no: Any) -> Int32:
    return Int32(cutlass.select_(condition, Int32(yes), Int32(no)))


class RowPart:
    """One block's part of a row.

    `floats` are the fields of a `Cap`, those of a `Smoothing`, and the scale of the z-loss.
    """

    def __init__(
        self, variant: LossVariant, args: Arguments, floats: Sequence[Float32], row: Int64, target: Int32
    ) -> None:
        self.args, self.row, self.target, self.variant, self.format = (
            args,
            row,
            target,
            variant,
            _FORMATS[variant.dtype],
        )
        limit, inverse, *smoothing, self.z_scale = map(Scalar, floats)
        self.cap = Cap(limit, inverse) if variant.capped else None
        self.smoothing = Smoothing(*smoothing) if variant.smooth else Smoothing(epsilon=0.0, kept=1.0, per_class=None)
        self.thread, self.threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        self.rank, self.shared = cute.arch.block_idx_in_cluster(), shared_memory()
        self.size, self.width, classes = self.format.size, VECTOR_BYTES // self.format.size, Int32(args.classes)
        self.source = args.logits + row * args.row_stride * self.size
        self.sink = args.d_logits + row * args.out_row_stride * self.size

        # The head reaches to the first 16-byte boundary. The blocks then take the row's vectors in turn.
        head = cutlass.min(choose(args.step == 1, (Int32(-self.source) & (VECTOR_BYTES - 1)) // self.size, 0), classes)
        vectors = (classes - head) // self.width
        first = cutlass.min(self.rank * Int32(args.vectors_per_block), vectors)
        self.vectors, self.column = (
            cutlass.min(Int32(args.vectors_per_block), vectors - first),
            head + first * self.width,
        )
        in_body = (target >= head) & (target < head + vectors * self.width)
        targets_vector = (target - head) // self.width
        self.skipped = choose(in_body, targets_vector - first, -1)  # among this block's vectors

        # The head and the tail have two vectors' worth of threads, and the target's vector has the next.
        edge = choose(self.thread < head, self.thread, self.thread + vectors * self.width)
        place = self.thread - 2 * self.width
        self.loose_column = choose(place < 0, edge, head + targets_vector * self.width + place)
        is_needed = (place < 0) | (in_body & (place < self.width))
        self.has_loose = (self.rank == 0) & (self.loose_column < classes) & is_needed

    # The DSL carries an object through every branch that calls a method of it. This one never changes.
    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> "RowPart":
        return self

    def stored(self, column: Int32, wanted: Any = True) -> Int32:
        """A logit's bits, from global memory."""
        return load(self.source + column * self.args.step * self.size, "r", wanted, self.size)

    def logit(self, column: Int32, wanted: Any = True) -> Scalar:
        return self.format.unpack(self.stored(column, wanted))[0]

    def place(self, element: Int32) -> Int32:
        """An element's address in shared memory."""
        return self.shared + PART_OFFSET + self.size * element

    def words(self, vector: Int32) -> tuple[Int32, ...]:
        return load_vector(self.place(vector * self.width))

    def logits(self, vector: Int32) -> list[Scalar]:
        return [logit for word in self.words(vector) for logit in self.format.unpack(word)]

    def share(self, column: Int32) -> Any:
        """A class's share of the smoothing, or None."""
        if self.variant.weighs_smoothing:
            return self.smoothing.per_class * Scalar(load(self.args.weights + WORD * Int64(column)))
        return self.smoothing.per_class if self.variant.smooth else None

    def shares(self, vector: Int32) -> list[Any]:
        return [self.share(self.column + vector * self.width + at) for at in range(self.width)]

    def vector_sink(self) -> tuple[Int64, Any]:
        """Where the gradient of the first vector goes, and whether whole vectors can be written from there on."""
        first = self.sink + Int64(self.column) * self.size
        return first, (self.args.out_step == 1) & (Int32(first) & (VECTOR_BYTES - 1) == 0)

    def write(self, column: Int32, gradient: Scalar, wanted: Any = True) -> None:
        store(self.sink + column * self.args.out_step * self.size, self.format.pack([gradient])[0], wanted, self.size)
