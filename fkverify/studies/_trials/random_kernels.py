"""Seeded kernels that mix fp32 arithmetic, functions, casts and reductions over a tile, as real ones do."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fkverify.studies._trials.trial import Trial

_COUNT = 200
_TILES = ((1, 1024), (4, 256), (16, 64), (64, 32))
_ARITHMETIC = ("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {c}", "{a} * {b} + {d}", "{a} + {c}")
_OTHERS = (
    *("{a} / (1.0 + tl.abs({b}))", "{a} / {c}", "tl.maximum({a}, {b})", "tl.where({a} > {b}, {d}, -{a})", "-{a}"),
    *("tl.exp(-tl.abs({a}))", "tl.exp2(tl.minimum({a}, 4.0))", "tl.log(1.0 + {a} * {a})", "tl.sigmoid({a})"),
    *("tl.sqrt(tl.abs({a}))", "tl.rsqrt({a} * {a} + 1e-6)", "libdevice.tanh({a})", "tl.erf({a})", "tl.sin({a})"),
    *("{a}.to(tl.bfloat16).to(tl.float32)", "{a}.to(tl.float16).to(tl.float32)"),
    *(
        "{a} - tl.sum({b} + x, 1, True) * 0.01",
        "{a} * tl.sum({b} * y, 1, True)",
        "{a} - tl.max({b} + z, 1, keep_dims=True)",
    ),
)


def _trial(seed: int) -> Trial:
    random = np.random.RandomState(seed)
    rows, columns = _TILES[seed % len(_TILES)]
    lines = [
        f"rows, columns = tl.arange(0, {rows})[:, None], tl.arange(0, {columns})[None, :]",
        f"at = rows * {columns} + columns",
        "x, y, z = tl.load(xs + at).to(tl.float32), tl.load(ys + at), tl.load(zs + at)",
        "per_row, per_column = tl.load(zs + rows), tl.load(ys + columns)",
    ]
    names = ["per_row", "per_column", "z", "y", "x"]
    for step in range(random.randint(4, 12)):
        form = random.choice(_ARITHMETIC if random.rand() < 0.55 else _OTHERS)
        b, d = random.choice(names, 2)
        lines.append(f"v{step} = {form.format(a=names[-1], b=b, d=d, c=round(random.uniform(0.1, 3), 3))}")
        names.append(f"v{step}")
    lines.append(f"tl.store(out + at, {names[-1]})")
    return Trial(
        f"random kernel {seed}",
        "\n".join(lines),
        (("float32", "bfloat16")[random.randint(2)], "float32"),
        "float32",
        values="normal",
        results=rows * columns,
        warps=int(random.choice([1, 2, 4, 8])),
        fuses=seed % 10 > 0,
    )


def trials() -> Iterator[Trial]:
    return map(_trial, range(_COUNT))
