"""The records that the engine and Python share. A field that names another record or an array holds its address."""

from __future__ import annotations

import ctypes
from enum import IntEnum, IntFlag
from typing import Any

I64, I32, U32 = ctypes.c_int64, ctypes.c_int32, ctypes.c_uint32

LANES, ALL_LANES = 32, 0xFFFF_FFFF
WORD = 4 * LANES  # the bytes that 32 bits of a register take in a warp
LOG_ROWS = 8  # see `tags.TapeTags`
BARRIERS = 16  # of a block
MOST_GROUPS = 64  # of `cp.async`, that a thread has committed and not waited for
MOST_ORIGINS = 1 << 12
CACHE_ENTRIES = 1 << 14
SUSPECT_ENTRIES = 1 << 22
MOST_PRODUCT_DOUBLES = (128 + 3) * 256 + 2 * 32 * (128 + 256)  # the totals, three rows more, and the operands twice
ROOM = 1 << 18  # nodes and records: more than one instruction can make

# Generic addresses. A global one is the host's own, and lies below all these.
WINDOW_BITS = 48
RANK_BITS = 24  # above them, a shared address has its block's rank in the cluster, as on a GPU
BEFORE_LAUNCH = 1  # the record of a write to a tensor that every access follows
FORBIDDEN = -1  # in place of a write's record: the bytes between two shared variables


class StateSpace(IntEnum):
    """The first four are numbered as their windows are."""

    GLOBAL = 0
    CLUSTER = 1
    LOCAL = 2
    CONSTANT = 3  # with the kernel's parameters
    SHARED = 4
    GENERIC = 5


class Do(IntEnum):
    """What a step does."""

    COMPUTE = 0
    BRANCH = 1
    LOAD = 2
    STORE = 3
    ATOMIC = 4
    MEET = 5  # the lanes of a mask wait for each other
    SHUFFLE = 6
    BARRIER = 7
    FENCE = 8
    EXIT = 9
    COPY = 10  # `cp.async`
    COMMIT_COPIES = 11
    WAIT_FOR_COPIES = 12
    MMA = 13
    REQUIRE_OWNED = 14  # that no asynchronous operation has these registers
    PASS_OWNER = 15
    REARRANGE = 16  # moves bytes among a warp's registers, by a table
    UNIT = 17  # Python does it


class Is(IntFlag):
    """The flags of a step, and of the record of an access."""

    STRONG = 1  # atomic, relaxed or volatile
    VOLATILE = 2
    RELEASE = 4
    BLOCK_SCOPE = 8
    UNOBSERVED = 16  # an atomic operation whose result is not used, and that acquires nothing
    WHOLE_WARP = 32  # every living lane must be at this step
    ANYWHERE = 64  # lanes may meet at different steps of this kind
    WAITS = 128  # of a barrier
    ASYNC_PROXY = 256
    SILENT = 512  # a write that changed no bit
    IN_ORDER = 1024  # of an asynchronous unit that keeps its own operations in order
    WARP_GROUP = 2048  # four warps must be at this step
    WRITE = 4096
    AUTHORS = 8192  # a barrier that the kernel's author wrote, and not its compiler
    REPLICATED = 16384  # a store whose lanes may meet at one address
    WRITES_BACK = 32768  # a strong store to what its thread has just loaded: an update in two halves
    NON_COHERENT = 65536  # a load through the cache for data that does not change


class Unit(IntEnum):
    """An agent is what makes accesses: a warp's threads, or a unit on its behalf. It is `UNITS * warp + unit`."""

    THREADS = 0
    COPIES = 1
    BULK_READS = 2
    BULK_WRITES = 3
    PRODUCTS = 4
    TENSOR_LOADS = 5
    TENSOR_STORES = 6


class Fence(IntEnum):
    """What may have to lie on the way from a store to a read, besides any order."""

    NONE = 0
    SHARED_PROXY = 1  # a `fence.proxy.async` that covers shared memory
    GLOBAL_PROXY = 2
    AUTHORS_BARRIER = 3


UNITS = 8
NOBODY, EARLIER_LAUNCH = -1, -2  # agents. Those below are single operations, such as a TMA load


class Request(IntEnum):
    ADVANCE = 0
    APPROXIMATE = 1  # (which function, the address of 32 floats)
    CHECK = 2  # (the number of places, their size): in `MachineState.region`, at `.offsets`
    NODE = 3  # (agent, a node that it follows)
    JOIN = 4  # (two nodes)
    RELEASE = 5
    ACQUIRE = 6  # (a node)
    REACHES = 7  # (a node): whether `MachineState.known` comes after it
    START = 8  # (a cluster's storage)
    LEVELS = 9  # (the address for them, the first entry): see `taping`
    MULTIPLY = 10  # (a `MatrixPlan`, an address with room for `MOST_PRODUCT_DOUBLES`)


class Stop(IntEnum):
    """Why the engine has returned."""

    NONE = 0
    FINISHED = 1
    STALLED = 2
    PAUSED = 3  # now and then, so that Python can be interrupted
    UNIT = 4
    CLUSTER_ENDED = 5
    # The step has not run, and will be tried again.
    UNMAPPED = 6
    FIRST_WRITE = 7
    FINER = 8
    FULL = 9
    # Faults.
    STRAY = 10
    MISALIGNED = 11
    RACE = 12
    TAINTED = 13
    DEPENDENT = 14  # an access to what the launch before may still use
    SUSPECTS = 15  # the table of them is as full as it may get
    BLOCK_ABSENT = 16  # an access to the shared memory of one that may not have started, or has ended


class Hazard(IntEnum):
    """The cause of a taint or a race."""

    UNWRITTEN = 0
    ABSENT_LANE = 1
    READ_AFTER_WRITE = 2
    WRITE_AFTER_READ = 3
    WRITE_AFTER_WRITE = 4
    NO_FENCE = 5
    REGISTER = 6


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class StepRecord(ctypes.Structure):
    _fields_ = [
        *_fields(I64, "handler words"),  # `words` are offsets in a warp's registers
        ("number", I64),  # an address's offset, a branch's goal, and the like
        *_fields(I32, "do guard negation flags space size count weight"),
        ("has_run", I64),
    ]


class AccessRecord(ctypes.Structure):
    """The record of an access. Those to one place are a list, from the latest."""

    _fields_ = [
        *_fields(I32, "agent warp pc flags"),
        ("time", I32),  # the number of the next node: any later one of its agent's comes after it
        ("epoch", I32),  # its warp's, for the order among lanes
        *_fields(I32, "next unused"),
    ]


class ShadowCell(ctypes.Structure):
    """The accesses to a few bytes since their last plain write. The lanes are those of each list's first record."""

    _fields_ = [
        *_fields(I32, "writes reads updates released released_in_block releasing_block"),
        *_fields(U32, "writers readers"),
    ]


class Pool(ctypes.Structure):
    _fields_ = _fields(I64, "items count capacity")


class Node(ctypes.Structure):
    """A point in the order of events. It comes after its two parents, and after all that its agent did before it.

    `fences` has a bit for each `Fence` that it is.
    """

    _fields_ = [("agent", I32), *_fields(I32, "left right fences visit visit_fenced")]


class Region(ctypes.Structure):
    """A tensor's storage, or a block's shared or tensor memory, or a cluster's local memory."""

    _fields_ = [
        *_fields(I64, "start size data tags"),
        *_fields(I64, "cells shift pool"),  # a cell serves 2**shift bytes; with no cells nothing is checked
        *_fields(I64, "is_global is_writable was_read"),
        ("starts_written", I64),  # throughout. If not, the cells that do have the record `BEFORE_LAUNCH`
        ("earlier_use", I64),  # by a launch that may still run: `Is.WRITE`, or 1 for reads alone
    ]


class Conflict(ctypes.Structure):
    """A taint or a race: the access that met it, and the other one."""

    _fields_ = [
        *_fields(I64, "cause region offset lane other_lanes"),
        ("access", AccessRecord),
        ("other", AccessRecord),
    ]


class Barrier(ctypes.Structure):
    _fields_ = _fields(I64, "arrived expected waiting node fenced trues")  # threads; `waiting` is a mask of warps


class BlockRecord(ctypes.Structure):
    _fields_ = [
        *_fields(I64, "warps living rank number has_met_cluster"),
        ("shared", Region),
        ("barriers", Barrier * BARRIERS),
    ]


class Warp(ctypes.Structure):
    _fields_ = [
        *_fields(I64, "registers tags block cluster index number local_start"),
        ("owners", I64),  # by word: the group of `wgmma` that has it, and the step that gave it
        # Masks. A living lane is ready unless it is gathering the others, is blocked, or rests from a spin.
        *_fields(I64, "living gathering blocked resting"),
        *_fields(I64, "polled last_polled last_changes turns"),  # to tell a spin
        *_fields(I64, "known acquired fenced fenced_in_block"),  # nodes
        # Lanes have met at the epoch `met_all`, and each two at `met`.
        *_fields(I64, "epoch met_all"),
        *_fields(I64, "copies_waited copies_shared"),  # nodes: what some lane has waited for, and what all know of
        *_fields(I64, "result_word group_step groups_done"),
        *_fields(I32 * LANES, "pcs released_at groups_committed"),
        ("met", I32 * (LANES * LANES)),
        ("groups", I32 * (LANES * MOST_GROUPS)),
    ]


class Cluster(ctypes.Structure):
    """The storage of a cluster of blocks, which serves one after another."""

    _fields_ = [*_fields(I64, "blocks warps living turn serial steps"), ("pool", Pool), ("local", Region)]


class MachineState(ctypes.Structure):
    _fields_ = [
        *_fields(I64, "engine steps tables"),
        # The launch.
        *_fields(I64, "warps_in_block blocks_in_cluster threads frame_size"),
        *_fields(I64 * 3, "cluster_shape clusters"),
        *_fields(I64, "cluster_count next_cluster order is_reversed"),
        *_fields(I64, "index_words variable_words kept_words"),  # see `program.Program`
        *_fields(I64, "residents resident_count current tells_of_ends"),
        *_fields(I64, "tensors tensor_count last_tensor"),
        ("constants", Region),
        # The mode.
        *_fields(I64, "is_checked has_tags is_tainting needs_taints"),
        ("trusts_no_compiler", I64),  # see `CompilerHabits.authors_barriers`
        *_fields(I64, "log log_count log_capacity lost_at"),
        # Progress.
        *_fields(I64, "changes spins is_polling pause_at executed thread_instructions"),
        # The step that runs, or that the event is of.
        *_fields(I64, "warp pc mask address region size"),
        # The order of events, and the accesses.
        *_fields(Pool, "nodes pool"),
        *_fields(I64, "stack visit cache"),
        ("access", AccessRecord),
        *_fields(I64, "known viewer"),  # the node that the access follows, and whose knowledge that is
        *_fields(I64, "made made_next made_pool made_flags"),  # the record that was last made of it
        *_fields(
            I64, "checked_region regions offsets marks"
        ),  # arrays, for each place; `marks` as `accesses.check` has them
        *_fields(I64, "origins origin_count suspects suspected suspect_count most_suspects"),
        ("fault", Conflict),
        ("scratch", I64),
    ]


class MatrixPlan(ctypes.Structure):
    """How the engine runs one form of product in fp32: result = sign * left @ right + addend."""

    _fields_ = [
        *_fields(I64, "rows columns depth products"),
        # Arrays of each element's offset in bytes. For `mma` it is 128 times the number of a step's word, plus a byte.
        *_fields(I64, "left right addend result"),
        *_fields(I64, "left_start right_start result_start"),  # what a unit's offsets count from
        *_fields(I64, "bits left_values right_values"),  # tables of each pattern's value and binade; none for TF32
        *_fields(ctypes.c_double, "sign last_bit least_binade result_bit"),
    ]
