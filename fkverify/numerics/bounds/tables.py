"""torch's ops by the kind of step that they are, and what each elementwise one rounds.

An op goes by its name in aten, without the underscore that ends an in-place one.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, FAR_EXPONENT, SIGMOID, TANH

_LIBRARY_FUNCTION = 4.0  # an allowance of 2 ULP, as for a division

# The roundings of an elementwise op, relative to its result, in u.
ROUNDINGS = {
    **dict.fromkeys(("neg", "abs", "sign", "sgn", "floor", "ceil", "round", "trunc", "maximum", "minimum"), 0.0),
    **dict.fromkeys(("relu", "clamp", "clamp_min", "clamp_max", "threshold_backward"), 0.0),
    **dict.fromkeys(("add", "sub", "rsub", "mul"), 1.0),
    **dict.fromkeys(("div", "reciprocal"), DIVISION),
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "erf", "erfc", "log1p", "expm1"), _LIBRARY_FUNCTION),
    **dict.fromkeys(("log", "log2", "log10", "sin", "cos"), _LIBRARY_FUNCTION),
    **{"exp": EXP, "exp2": EXP, "sigmoid": SIGMOID, "tanh": TANH},
}
UNLISTED_ROUNDINGS = _LIBRARY_FUNCTION  # of any other that cannot be taken apart

# What approximate instructions add to that, in u, as a function of the argument x and the result y.
ABSOLUTE: dict[str, Callable[[Tensor, Tensor], Tensor | float]] = {
    # The error of x * log2(e), times the function's slope.
    "exp": lambda x, y: EXP_ARGUMENT * x.abs().clamp_max(FAR_EXPONENT) * y,
    "sigmoid": lambda x, y: EXP_ARGUMENT * x.abs().clamp_max(FAR_EXPONENT) * y * (1 - y),
    # lg2.approx errs by 2**-22 even where its result is near 0. An erf that is made as 1 - something gets the same.
    **dict.fromkeys(("log", "log2", "log10", "erf"), lambda x, y: 4.0),
    # An allowance of 2**-21 for sin.approx and cos.approx, and the rounding of x / (2 * pi).
    **dict.fromkeys(("sin", "cos"), lambda x, y: 8 + x.abs()),
}
# Elementwise ops that round nothing on small integers, or with a power of two.
MAY_BE_EXACT = frozenset({"add", "sub", "rsub", "mul", "div"})
# Elementwise ops whose result jumps at a tie. `_to_copy` is here as a cast to fp8 or to an integer.
JUMPS = frozenset({"floor", "ceil", "round", "trunc", "_to_copy"})

# Ops that only move elements. The same op moves their bounds.
MOVES = frozenset(
    {
        *("_to_copy", "clone", "copy", "fill", "zero"),
        *("cat", "stack", "flip", "roll", "repeat", "constant_pad_nd"),
        *("where", "masked_fill", "tril", "triu"),
        *("index", "index_select", "gather", "embedding"),
        *("scatter", "select_scatter", "slice_scatter", "select_backward", "slice_backward"),
    }
)
# For the moves that may be given integers as data, and not as indices: the positions of those arguments.
DATA_ARGUMENTS = {
    "cat": (0,),
    "stack": (0,),
    "copy": (1,),
    "fill": (1,),
    "where": (1, 2),
    "masked_fill": (2,),
    "constant_pad_nd": (2,),
    "scatter": (3,),
}
# The moves that carry an integer's bound along. Any other use of an integer, as an index above all, takes it for exact.
INTEGER_MOVES = frozenset({"_to_copy", "clone", "copy", "cat", "stack", "masked_fill", "flip", "constant_pad_nd"})
# The moves that may change a dtype, each with the position of its source.
CASTS = {"_to_copy": 0, "copy": 1}

# Ops that add elements at indices, where several may meet.
INDEXED_SUMS = frozenset({"index_add", "scatter_add", "index_put", "_index_put_impl", "embedding_dense_backward"})
SUMS = frozenset({"sum", "mean", "cumsum"})
MATRIX_PRODUCTS = frozenset({"mm", "bmm"})
# Ops that pick elements by their values.
SELECTIONS = frozenset({"amax", "amin", "max", "min", "sort", "topk"})
