"""Derives each element's scale from a reference in plain PyTorch, by carrying a running error bound through it.

The reference runs in float64, forward and backward, under a dispatch mode. Each tensor has a bound, in u = 2**-24, on
what an fp32 kernel that took the same steps would have lost there.

`dispatch` sees each of torch's ops, `tables` says what kind of step it is, `rules` works out its bound, and `store`
keeps that beside the result.
"""

from fkverify.numerics.bounds.dispatch import Bounds, wide

__all__ = ["Bounds", "wide"]
