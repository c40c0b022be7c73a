"""One trial: a kernel's source, and inputs that are the same on every machine."""

from __future__ import annotations

import itertools
import linecache
import math
import textwrap
import zlib
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fkverify.emulation.arithmetic.formats import Array

# Where conversions tie, saturate or wrap, and where functions overflow or change their method.
_FLOAT_EDGES = (
    *(0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 0.5, 1.5, -2.5, 0.1, 3.0, -2.0, math.pi, 1e-40),
    *(127.5, 128.0, 200.0, -129.0, 255.5, 464.0, 61440.0, 65520.0, 1e6, 1e10, -90.0, 88.5, -130.0),
    *(2.0**31, -(2.0**31), 2.0**32, 2.0**63, -(2.0**63), 2.0**64),
)
_INTEGER_EDGES = (0, 1, -1, 2, 3, -7, 8, 15, 16, 31, 32, 33, 63, 64, 127, -128, 255, 257, 2**24 + 1, 2**53 + 1)


def _edges(dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([value % 2**64 for value in (*_INTEGER_EDGES, limits.min, limits.max)], np.uint64).astype(dtype)
    info = ml_dtypes.finfo(dtype)
    least, normal, largest = float(info.smallest_subnormal), float(info.smallest_normal), float(info.max)
    return np.array([*_FLOAT_EDGES, least, -least, normal - least, normal, largest, -largest]).astype(dtype)


def operand_values(kind: str, dtype: np.dtype[Any], operand: int, size: int, random: np.random.RandomState) -> Array:
    """`kind` is "hard", which pairs every edge with every other, "wide", "tiny" or "normal"."""
    if dtype.kind in "iu":
        values = random.randint(0, 2**64, size, np.uint64).astype(dtype)
        if kind == "hard":
            values >>= random.randint(0, 8 * dtype.itemsize, size).astype(dtype)
    else:
        least = ml_dtypes.finfo(dtype).minexp // (2 if dtype.itemsize > 1 and dtype != np.float16 else 1)
        low, high = {"normal": (0, 1), "tiny": (least - 12, least + 2)}.get(kind, (-6, 6))
        values = np.ldexp(random.standard_normal(size), random.randint(low, high, size))
        # Releases of ml_dtypes differ in whether they round a float64 once or twice.
        values = (values.astype(np.float32) if dtype.itemsize < 4 else values).astype(dtype)
    if kind == "hard":
        edges = _edges(dtype)
        pairs = np.array(list(itertools.product(range(len(edges)), repeat=2)))
        values[: len(pairs)] = edges[pairs[:, operand] if operand < 2 else random.randint(len(edges), size=len(pairs))]
        values[-size // 4 :] = np.frombuffer(random.bytes(size // 4 * dtype.itemsize), dtype)
    return values


def _tensor(values: Array) -> torch.Tensor:
    return torch.from_numpy(values.view(np.uint8)).view(getattr(torch, values.dtype.name))


@dataclass(frozen=True)
class Trial:
    name: str
    body: str  # of a kernel whose arguments are `xs`, `ys`, `zs` and `out`
    inputs: tuple[str, ...]  # the dtypes of the first three, by NumPy's names; the last one is repeated
    output: str
    values: str = "hard"
    size: int = 4096  # of each input
    results: int = 4096
    programs: int = 1
    warps: int = 4
    fuses: bool = True

    def kernel(self) -> Any:
        source = f"def trial(xs, ys, zs, out):\n{textwrap.indent(textwrap.dedent(self.body).strip(), '    ')}\n"
        file = f"<trial {self.name}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads it there
        namespace = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
        exec(compile(source, file, "exec"), namespace)
        return triton.jit(namespace["trial"])

    def arguments(self) -> list[torch.Tensor]:
        random = np.random.RandomState(zlib.crc32(self.name.encode()))
        dtypes = [np.dtype(name) for name in (*self.inputs, self.inputs[-1], self.inputs[-1])[:3]]
        with np.errstate(all="ignore"):
            inputs = [
                operand_values(self.values, dtype, index, self.size, random) for index, dtype in enumerate(dtypes)
            ]
        return [_tensor(values) for values in (*inputs, np.zeros(self.results, self.output))]

    def run(self, device: str) -> Array:
        """Runs the trial. On "cpu", emulation must be on."""
        *inputs, out = (tensor.to(device) for tensor in self.arguments())
        self.kernel()[(self.programs,)](*inputs, out, num_warps=self.warps, enable_fp_fusion=self.fuses)
        return out.view(torch.uint8).cpu().numpy().view(self.output)


def bits(results: Array) -> Array:
    """The results' bits, with one NaN for all: emulation does not follow their payloads."""
    with np.errstate(all="ignore"):
        alike = results if results.dtype.kind in "iu" else np.where(np.isnan(results), np.nan, results.astype(float))
    return alike.view(f"u{alike.itemsize}")


def digest(results: Array) -> str:
    return f"{zlib.crc32(bits(results).tobytes()):08x}"
