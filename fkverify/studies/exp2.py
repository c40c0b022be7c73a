"""What does replacing `exp` by `exp2` do to cross-entropy? One plain fp32 kernel, with each exponential in turn."""

from __future__ import annotations

import torch

from fkverify.kernels.cross_entropy import cross_entropy_and_grad
from fkverify.numerics import metrics
from fkverify.records import text
from fkverify.references import cross_entropy as reference
from fkverify.running import devices
from fkverify.studies import Show
from fkverify.studies._kernels import plain_cross_entropy


def study(show: Show) -> bool:
    where = devices.load()
    torch.manual_seed(0)
    rows, classes = 256 if where.torch.type == "cuda" else 2, 128256
    logits, target = (
        3 * torch.randn(rows, classes, device=where.torch),
        torch.randint(classes, (rows,), device=where.torch),
    )
    pieces = list(reference.evaluate(logits, target, reduction="none", d_loss=torch.ones(rows, device=where.torch)))
    with where.active():
        results = {name: plain_cross_entropy(logits, target, name) for name in ("libdevice.exp", "tl.exp", "exp2")}
        results["ours"] = cross_entropy_and_grad(logits, target, reduction="none")
    lines = []
    for name, outputs in results.items():
        lines.append([name, "yes" if all(map(torch.equal, outputs, results["tl.exp"])) else "no"])
        for output, got in zip(("loss", "d_logits"), outputs, strict=True):
            ulps = torch.cat(
                [
                    metrics.ulp_error(got[each.where], each.exact.value).flatten()
                    for each in pieces
                    if each.output == output
                ]
            )
            lines[-1] += [text.number(float(ulps.max())), text.number(float(ulps.square().mean().sqrt()))]
    show(f"fp32, {rows} x {classes} logits of 3 * randn, {where.label}; errors in ULPs")
    show(
        text.table(
            ("exponential", "tl.exp's bits", "loss max", "loss RMS", "gradient max", "gradient RMS"), lines, left=2
        )
    )
    return lines[2][1] == "yes"
