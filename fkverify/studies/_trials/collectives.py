"""Reductions, scans and matrix products, in the layouts that the compiler picks for various shapes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fkverify.studies._trials.trial import Trial

_PROGRAMS = 16
_TILES = ((1, 32, 1), (1, 128, 4), (1, 1024, 4), (1, 8192, 8), (16, 32, 2), (64, 64, 4), (4, 512, 4), (128, 16, 8))
_E4M3, _E5M2 = "float8_e4m3fn", "float8_e5m2"


def _tile(rows: int, columns: int, offset: int = 0) -> str:
    """Source that loads a tile. With an odd offset, no load is of a vector."""
    return f"""
        rows, columns = tl.arange(0, {rows}), tl.arange(0, {columns})
        at = tl.program_id(0) * {rows * columns} + rows[:, None] * {columns} + columns[None, :]
        x, y = tl.load(xs + {offset} + at), tl.load(ys + {offset} + at)
    """


def reductions() -> Iterator[Trial]:
    kinds = (
        ("x", "float32", 0),
        ("x", "float32", 1),
        ("x * y", "float32", 0),
        ("x.to(tl.float32) * 0.3", "bfloat16", 0),
        ("x", "float16", 0),
    )
    for (rows, columns, warps), (term, dtype, offset) in itertools.product(_TILES, kinds):
        for axis in (1, 0, None) if rows > 1 else (1,):
            count, index = {1: (rows, "rows"), 0: (columns, "columns"), None: (1, "0")}[axis]
            store = f"    tl.store(out + tl.program_id(0) * {count} + {index}, tl.sum({term}, {axis}))"
            yield Trial(
                f"sum of {term} along {axis} of {rows} x {columns} {dtype} at {offset}",
                _tile(rows, columns, offset) + store,
                (dtype,),
                "float32",
                values="normal",
                size=_PROGRAMS * rows * columns + 16,
                results=_PROGRAMS * count,
                programs=_PROGRAMS,
                warps=warps,
            )
    for name, dtype in itertools.product(("max", "min", "argmax", "argmin"), ("float32", "bfloat16", "int32")):
        body = _tile(512, 8) + f"    tl.store(out + rows, tl.{name}(tl.where(y == y, y, 1), 1))"
        yield Trial(f"{name} of {dtype}", body, (dtype,), "float64", results=512)


def scans() -> Iterator[Trial]:
    calls = ("tl.cumsum(x, 1)", "tl.cumsum(x, 0)", "tl.cumsum(x, 1, reverse=True)", "tl.cumprod(1 + x / 64, 1)")
    for (rows, columns, warps), call in itertools.product(_TILES, calls):
        body, size = _tile(rows, columns) + f"    tl.store(out + at, {call})", rows * columns
        yield Trial(f"{call} of {rows} x {columns}", body, ("float32",), "float32", "normal", size, size, warps=warps)


def _dot(
    m: int, k: int, dtypes: tuple[str, str], call: str, values: str = "wide", warps: int = 4, n: int = 32
) -> Trial:
    body = f"""
        m, n, k = tl.arange(0, {m}), tl.arange(0, {n}), tl.arange(0, {k})
        a, b = tl.load(xs + m[:, None] * {k} + k[None, :]), tl.load(ys + n[None, :] * {k} + k[:, None])
        c = tl.load(zs + m[:, None] * {n} + n[None, :]) * {0.0 if values == "tiny" else 1.0}
        tl.store(out + m[:, None] * {n} + n[None, :], {call})
    """
    name = f"{call} of {values} {m} x {k} x {n} {' and '.join(dtypes)} in {warps} warps"
    return Trial(name, body, (*dtypes, "float32"), "float32", values, size=16384, results=m * n, warps=warps)


def dots() -> Iterator[Trial]:
    pairs = [(dtype, dtype) for dtype in ("float16", "bfloat16", "float32", _E4M3, _E5M2)] + [(_E4M3, _E5M2)]
    for m, dtypes, values in itertools.product((16, 64), pairs, ("wide", "tiny", "hard")):
        yield _dot(m, 64, dtypes, "tl.dot(a, b, c)", values)
    for m in (16, 64):
        for precision, values in itertools.product(("ieee", "tf32x3", "bf16x3", "bf16x6"), ("wide", "hard")):
            yield _dot(m, 32, ("float32",) * 2, f"tl.dot(a, b, c, input_precision={precision!r})", values)
        for dtype, values in itertools.product(("float16", _E4M3), ("wide", "tiny")):
            yield _dot(m, 64, (dtype,) * 2, "tl.dot(a, b, c.to(tl.float16), out_dtype=tl.float16)", values)
        for limit in (0, 32, 64, 128):
            yield _dot(m, 128, (_E4M3,) * 2, f"tl.dot(a, b, c, max_num_imprecise_acc={limit})")
        yield _dot(m, 64, ("int8",) * 2, "tl.dot(a, b)")
        yield _dot(m, 32, ("float64",) * 2, "tl.dot(a, b) * 4096 % 1.0")
        yield _dot(m, 64, ("float16",) * 2, "c + tl.dot(a, b)")
        yield _dot(m, 64, ("bfloat16", "int8"), "tl.dot(a, b.to(tl.bfloat16), c)")
        yield _dot(m, 64, (_E4M3, "float16"), "tl.dot(a.to(tl.float16), b, c)")
        yield _dot(m, 64, ("float16",) * 2, "tl.dot(a.to(tl.float32), b.to(tl.float32), c)")
        yield _dot(m, 64, ("float32",) * 2, "tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), c)")
        yield _dot(m, 32, ("bfloat16",) * 2, "tl.dot(tl.dot(a, b).to(tl.bfloat16), b, c)")
        for axis, warps in itertools.product((0, 1), (4, 8)):
            yield _dot(m, 32, ("float16",) * 2, f"tl.sum(tl.dot(a, b), {axis}, True) + c", warps=warps, n=64)
    yield _dot(64, 64, (_E4M3,) * 2, "tl.dot(a, b, c)", warps=2)
    yield _dot(128, 64, (_E4M3,) * 2, "tl.dot(a, b, c)", warps=8, n=16)


def scaled_dots() -> Iterator[Trial]:
    stored = {"e2m1": "uint8", "e4m3": _E4M3, "e5m2": _E5M2, "bf16": "bfloat16", "fp16": "float16"}
    pairs = (("e4m3", "e4m3"), ("e2m1", "e2m1"), ("e5m2", "e2m1"), ("bf16", "e2m1"), ("e4m3", "bf16"), ("e2m1", "fp16"))
    for m, (left, right), scales in itertools.product((16, 128), pairs, ("120 + (zs_ & 7)", "zs_")):
        depths = [32 if format == "e2m1" else 64 for format in (left, right)]
        a_scale, b_scale = (
            "None" if format.endswith("16") else f"({scales}).to(tl.uint8)".replace("zs_", f"tl.load(zs + {at} + two)")
            for format, at in ((left, "m[:, None] * 2"), (right, "512 + n[:, None] * 2"))
        )
        body = f"""
            m, n, two = tl.arange(0, {m}), tl.arange(0, 32), tl.arange(0, 2)[None, :]
            a = tl.load(xs + m[:, None] * 64 + tl.arange(0, {depths[0]})[None, :])
            b = tl.load(ys + n[None, :] * 64 + tl.arange(0, {depths[1]})[:, None])
            tl.store(out + m[:, None] * 32 + n[None, :], tl.dot_scaled(a, {a_scale}, {left!r}, b, {b_scale}, {right!r}))
        """
        name = f"{m} rows of {left} by {right} with {'any' if scales == 'zs_' else 'moderate'} scales"
        yield Trial(name, body, (stored[left], stored[right], "uint8"), "float32", "wide", size=8192, results=m * 32)
