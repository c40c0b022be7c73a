"""What does replacing `exp` by `exp2` do to cross-entropy? One plain fp32 kernel, with each exponential in turn."""

from __future__ import annotations

import torch
from torch import Tensor

from fkverify.kernels.cross_entropy import cross_entropy_and_grad
from fkverify.numerics import metrics
from fkverify.records import text
from fkverify.references import cross_entropy as reference
from fkverify.references.model import Piece
from fkverify.running import devices
from fkverify.studies import Show
from fkverify.studies._kernels import plain_cross_entropy

_CLASSES = 128256  # Llama 3's vocabulary
_ROWS_ON_A_GPU, _ROWS_EMULATED = 256, 2


def _largest_and_rms_ulps(got: Tensor, pieces: list[Piece]) -> list[str]:
    ulps = torch.cat([metrics.ulp_error(got[piece.where], piece.exact.value).flatten() for piece in pieces])
    return [text.number(float(ulps.max())), text.number(float(ulps.square().mean().sqrt()))]


def study(show: Show) -> bool:
    """Runs the study. It holds if `exp2` gives the very bits of `tl.exp`."""
    where = devices.load()
    torch.manual_seed(0)
    rows = _ROWS_ON_A_GPU if where.torch.type == "cuda" else _ROWS_EMULATED
    logits = 3 * torch.randn(rows, _CLASSES, device=where.torch)
    target = torch.randint(_CLASSES, (rows,), device=where.torch)
    pieces = list(reference.evaluate(logits, target, reduction="none", d_loss=torch.ones(rows, device=where.torch)))
    with where.active():
        results = {name: plain_cross_entropy(logits, target, name) for name in ("libdevice.exp", "tl.exp", "exp2")}
        results["ours"] = cross_entropy_and_grad(logits, target, reduction="none")
    same_bits = {name: all(map(torch.equal, outputs, results["tl.exp"])) for name, outputs in results.items()}
    lines = []
    for name, outputs in results.items():
        line = [name, "yes" if same_bits[name] else "no"]
        for output, got in zip(("loss", "d_logits"), outputs, strict=True):
            line += _largest_and_rms_ulps(got, [piece for piece in pieces if piece.output == output])
        lines.append(line)
    show(f"fp32, {rows} x {_CLASSES} logits of 3 * randn, {where.label}; errors in ULPs")
    header = "exponential", "tl.exp's bits", "loss max", "loss RMS", "gradient max", "gradient RMS"
    show(text.table(header, lines, left=2))
    return same_bits["exp2"]
