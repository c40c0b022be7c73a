"""Device arithmetic shared by the kernels. Errors are relative, in units of u = 2**-24.

Kernels that use it launch with `enable_fp_fusion=False`: every fused multiply-add is written out, so the roundings
counted here are the ones that happen.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

# Each constant is an fp32 value, and HIGH + LOW is right to 2**-48.
LOG2E_HIGH = tl.constexpr(1.4426950216293335)
LOG2E_LOW = tl.constexpr(1.92596298909109e-08)
LN2_HIGH = tl.constexpr(0.6931471824645996)
LN2_LOW = tl.constexpr(-1.904654323148236e-09)

# Adding one of these leaves no bit for a fraction, so the sum is rounded to an integer, or to an even one.
TO_INTEGER = tl.constexpr(1.5 * 2**23)
TO_EVEN = tl.constexpr(1.5 * 2**24)

# The complement of an exponent's five leading bits, filled up with these, is a power of four within 2**5 of the
# inverse. It is a normal number for every input: its exponent field is odd, and lies between 3 and 251.
COARSE_EXPONENT, INVERSE_FILL = tl.constexpr(0x7C000000), tl.constexpr(0x01800000)
# The compiler would take an instruction for each constant. 0xAE is the truth table of ~a & b | c.
COARSE_INVERSE_PTX = tl.constexpr(f"lop3.b32 $0, $1, {COARSE_EXPONENT.value}, {INVERSE_FILL.value}, 0xAE;")
SPLIT_BIAS = tl.constexpr(63)  # half of such a field, at 4**0


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x within 1 ULP, for x and a result that are normal."""
    if is_hip():
        result = 1.0 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def negated(x: tl.tensor) -> tl.tensor:
    """Costs nothing, as the next instruction takes the sign. In Triton 3.6, `-x` is a subtraction from zero."""
    return x * -1.0


@triton.jit
def exp_over_power(x: tl.tensor, n: tl.tensor) -> tl.tensor:
    """e**x / 2**n for an integer n, flushed to zero below 2**-126.

    `tl.exp` rounds `x * log2(e)` and is wrong by up to |x| u. Here the product stays exact until n has been taken
    from it, so only the remainder is rounded: if that is within 1, by 0.7 u. `ex2.approx` adds 2.45 u.
    """
    return tl.exp2(tl.fma(x, LOG2E_LOW, tl.fma(x, LOG2E_HIGH, negated(n))))


@triton.jit
def even_exponent(x: tl.tensor) -> tl.tensor:
    """The even integer nearest to x * log2(e), for |x| < 2**22. Half of it is an integer too."""
    return tl.fma(x, LOG2E_HIGH, TO_EVEN) - TO_EVEN


@triton.jit
def times_even_power(x: tl.tensor, n: tl.tensor) -> tl.tensor:
    """x * 2**n for an even n in fp32. Two steps reach 2**-252, and a subnormal result is rounded, not flushed."""
    half = tl.exp2(0.5 * n)
    return x * half * half


@triton.jit
def exponent_of(x: tl.tensor) -> tl.tensor:
    """floor(log2(|x|)) of an fp32 value, held between -127 and 126."""
    field = x.to(tl.int32, bitcast=True) & (0xFF << 23)  # the 8 bits above the 23 of the fraction
    return (tl.minimum(field, (127 + 126) << 23) >> 23) - 127


@triton.jit
def times_power(x: tl.tensor, n: tl.tensor) -> tl.tensor:
    """x * 2**n for any int32 n: exact, unless the result is subnormal or overflows."""
    # Two factors, as one cannot reach that far. `fields` is the sum of their exponent fields, each biased by 127 and
    # at most 254. A field of 0 makes its factor 0.
    fields = tl.minimum(tl.maximum(n + 254, 0), 508)
    first = fields >> 1
    return x * (first << 23).to(tl.float32, bitcast=True) * ((fields - first) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _coarse_inverse(bits: tl.tensor) -> tl.tensor:
    if is_hip():
        result = ~bits & COARSE_EXPONENT | INVERSE_FILL
    else:
        result = tl.inline_asm_elementwise(COARSE_INVERSE_PTX, "=r,r", [bits], tl.int32, True, 1)
    return result


@triton.jit
def split_exponent(stored: tl.tensor) -> tl.tuple:
    """(m, k + SPLIT_BIAS) with stored = m / 4**k exactly. m is fp32, and near enough to 1 that three can be multiplied.

    With that sign and bias, one instruction takes the exponent from the inverse and adds it to a sum.
    """
    x = stored.to(tl.float32)
    if stored.dtype == tl.float16:  # its whole range is near enough
        mantissa, exponent = x, SPLIT_BIAS
    else:
        inverse = _coarse_inverse(x.to(tl.int32, bitcast=True))
        mantissa, exponent = x * inverse.to(tl.float32, bitcast=True), inverse >> 24
    return mantissa, exponent


@triton.jit
def join_exponent(m: tl.tensor, shifted_k: tl.tensor, common: tl.tensor) -> tl.tensor:
    """m / 4**(k + common), for an m within 2**100 of 1: exact, unless the result is subnormal or overflows.

    `shifted_k` is the bits of k + TO_INTEGER. `common` is one integer for all elements, and costs no instruction.
    """
    exponent = (TO_INTEGER - common) - shifted_k.to(tl.float32, bitcast=True)
    root = tl.exp2(tl.minimum(exponent, 127.0))  # finite, so that an m of 0 gives 0
    return m * root * root


@triton.jit
def add_compensated(total: tl.tensor, lost: tl.tensor, term: tl.tensor) -> tl.tuple:
    """Adds `term` to `total`, and the rounding error of that to `lost` (Knuth's two-sum)."""
    new_total = total + term
    taken = new_total - total
    return new_total, lost + ((total - (new_total - taken)) + (term - taken))


@triton.jit
def in_vectors(count: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Shows the compiler what `_host.is_aligned` found of a size or a stride: that it is a multiple of 8."""
    return count // 8 * 8 if ALIGNED else count


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Asks an NVIDIA GPU's L2 cache for a line at each address, and does not wait."""
    # Inline PTX must have a result, so a comment takes it.
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)
