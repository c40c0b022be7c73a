"""quack's CuTe DSL kernels, which need a GPU."""

from __future__ import annotations

from torch import Tensor

from fkverify.errors import CannotVerify

try:
    from quack.cross_entropy import cross_entropy as _cross_entropy
except ModuleNotFoundError as error:
    raise CannotVerify(f"the target quack needs `pip install quack-kernels`: {error}") from None


def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    if not logits.is_cuda:
        raise CannotVerify("quack's kernels are in CuTe DSL, which runs on a GPU only")
    return _cross_entropy(logits, target, weight=weight, ignore_index=ignore_index, reduction=reduction)
