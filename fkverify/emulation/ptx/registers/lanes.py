"""A value in each of a warp's 32 lanes. Operating on one writes a line of LLVM's IR."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

WIDTH = 32
_FLOATS = {"half": 16, "float": 32, "double": 64}
_ROUNDING_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}  # as `llvm.set.rounding` numbers them


def _vector(element: str) -> str:
    return f"<{WIDTH} x {element}>"


class Code:
    """The body of a function that is being written."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocations: list[str] = []  # which belong at its start
        self.declarations: set[str] = set()

    def do(self, line: str) -> None:
        self.lines.append(line)

    def value(self, expression: str) -> str:
        self.do(f"%v{len(self.lines)} = {expression}")
        return f"%v{len(self.lines) - 1}"

    def lanes(self, element: str, expression: str, is_signed: bool = False) -> Lanes:
        return Lanes(self, self.value(expression), element, is_signed)

    def constant(self, numbers: float | Sequence[int], element: str = "i32", is_signed: bool = False) -> Lanes:
        def written(number: Any) -> str:
            if element in _FLOATS:
                exact = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
                return f"{element} 0x{struct.pack('>d', exact).hex().upper()}"
            half = 1 << int(element[1:]) - 1
            return f"{element} {(int(number) + half) % (2 * half) - half}"

        items = map(written, numbers) if isinstance(numbers, Sequence) else [written(numbers)] * WIDTH
        return Lanes(self, f"<{', '.join(items)}>", element, is_signed)

    def splat(self, scalar: str, element: str = "i32") -> Lanes:
        first = self.lanes(element, f"insertelement {_vector(element)} undef, {element} {scalar}, i32 0")
        return first.of_lane(0)

    def _pointer(self, address: str, offset: int, kind: str) -> str:
        return self.value(f"inttoptr i64 {self.value(f'add i64 {address}, {offset}')} to {kind}*")

    def load_scalar(self, address: str, offset: int, kind: str) -> str:
        return self.value(f"load {kind}, {kind}* {self._pointer(address, offset, kind)}")

    def store_scalar(self, scalar: str, address: str, offset: int, kind: str) -> None:
        self.do(f"store {kind} {scalar}, {kind}* {self._pointer(address, offset, kind)}")

    def load(self, address: str, offset: int = 0, element: str = "i32") -> Lanes:
        pointer = self._pointer(address, offset, kind := _vector(element))
        return self.lanes(element, f"load volatile {kind}, {kind}* {pointer}, align 4")

    def store(self, x: Lanes, address: str, offset: int = 0) -> None:
        self.do(f"store volatile {x}, {x.type}* {self._pointer(address, offset, x.type)}, align 4")

    def spill(self, x: Lanes) -> str:
        """Puts a value on the stack, and gives its address."""
        self.allocations.append(f"%stack{len(self.allocations)} = alloca {x.type}")
        address = self.value(f"ptrtoint {x.type}* %stack{len(self.allocations) - 1} to i64")
        self.store(x, address)
        return address

    def rounding(self, mode: str, function: Callable[..., Lanes], *args: Lanes) -> Lanes:
        """Applies a function with the host's own arithmetic set to round as `mode` says."""
        if mode == "rn":
            return function(*args)
        self.declarations.add("declare void @llvm.set.rounding(i32)")
        places = [self.spill(x) for x in args]  # memory keeps the arithmetic between the two changes of mode
        self.do(f"call void @llvm.set.rounding(i32 {_ROUNDING_MODES[mode]})")
        result = function(
            *(self.load(at, 0, x.element).signed(x.is_signed) for at, x in zip(places, args, strict=True))
        )
        place = self.spill(result)
        self.do(f"call void @llvm.set.rounding(i32 {_ROUNDING_MODES['rn']})")
        return self.load(place, 0, result.element)


def _operator(of_unsigned: str, of_signed: str = "", of_floats: str = "", swapped: bool = False) -> Any:
    def apply(self: Lanes, other: Lanes | float) -> Lanes:
        a, b = (self.like(other), self) if swapped else (self, self.like(other))
        name = of_floats if self.is_float else (of_signed or of_unsigned) if self.is_signed else of_unsigned
        is_test = "cmp" in name
        return self.code.lanes(
            "i1" if is_test else self.element, f"{name} {a}, {b.name}", self.is_signed and not is_test
        )

    return apply


class Lanes:
    """Comparisons of floats are false of a NaN, but for `!=`. A shift's count must be less than the width."""

    def __init__(self, code: Code, name: str, element: str, is_signed: bool = False) -> None:
        self.code, self.name, self.element, self.is_signed = code, name, element, is_signed
        self.type, self.is_float = _vector(element), element in _FLOATS
        self.bits = _FLOATS[element] if self.is_float else int(element[1:])

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _operator("add", of_floats="fadd")
    __mul__ = __rmul__ = _operator("mul", of_floats="fmul")
    __sub__, __rsub__ = (_operator("sub", "sub", "fsub", swapped) for swapped in (False, True))
    __truediv__, __rtruediv__ = (_operator("udiv", "sdiv", "fdiv", swapped) for swapped in (False, True))
    __lshift__, __rlshift__ = (_operator("shl", swapped=swapped) for swapped in (False, True))
    __rshift__, __rrshift__ = (_operator("lshr", "ashr", swapped=swapped) for swapped in (False, True))
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __eq__ = _operator("icmp eq", of_floats="fcmp oeq")
    __ne__ = _operator("icmp ne", of_floats="fcmp une")
    __lt__ = _operator("icmp ult", "icmp slt", "fcmp olt")
    __le__ = _operator("icmp ule", "icmp sle", "fcmp ole")
    __gt__ = _operator("icmp ugt", "icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp uge", "icmp sge", "fcmp oge")

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __neg__(self) -> Lanes:
        return self.code.lanes(self.element, f"fneg {self}") if self.is_float else 0 - self

    def __abs__(self) -> Lanes:
        return self.call("fabs") if self.is_float else where(self < 0, -self, self)

    def like(self, other: Lanes | float) -> Lanes:
        """A number becomes a constant of this type."""
        return other if isinstance(other, Lanes) else self.code.constant(other, self.element, self.is_signed)

    def signed(self, is_signed: bool = True) -> Lanes:
        return Lanes(self.code, self.name, self.element, is_signed)

    def _cast(self, name: str, element: str, is_signed: bool = False) -> Lanes:
        return self.code.lanes(element, f"{name} {self} to {_vector(element)}", is_signed)

    def resized(self, bits: int) -> Lanes:
        """An integer, cut or extended."""
        name = "bitcast" if bits == self.bits else "trunc" if bits < self.bits else "sext" if self.is_signed else "zext"
        return self._cast(name, f"i{bits}", self.is_signed)

    def to_float(self, element: str) -> Lanes:
        if not self.is_float:
            return self._cast("sitofp" if self.is_signed else "uitofp", element)
        return (
            self
            if element == self.element
            else self._cast("fpext" if _FLOATS[element] > self.bits else "fptrunc", element)
        )

    def to_integer(self, bits: int, is_signed: bool) -> Lanes:
        """Converts a float that is in range."""
        return self._cast("fptosi" if is_signed else "fptoui", f"i{bits}", is_signed)

    def bitcast(self) -> Lanes:
        """A float's bits, or the float that has these bits."""
        floats = {bits: name for name, bits in _FLOATS.items()}
        return self._cast("bitcast", f"i{self.bits}" if self.is_float else floats[self.bits])

    def call(self, intrinsic: str, *others: Lanes | float, flag: bool = False) -> Lanes:
        """One of LLVM's elementwise functions. `flag` passes the false that `ctlz` takes."""
        name = f"@llvm.{intrinsic}.v{WIDTH}{'f' if self.is_float else 'i'}{self.bits}"
        args = [str(self), *(str(self.like(x)) for x in others), *["i1 0"] * flag]
        types = [self.type] * (1 + len(others)) + ["i1"] * flag
        self.code.declarations.add(f"declare {self.type} {name}({', '.join(types)})")
        return self.code.lanes(self.element, f"call {self.type} {name}({', '.join(args)})", self.is_signed)

    def each(self, function: str) -> Lanes:
        """Applies a function of the C library to each double."""
        self.code.declarations.add(f"declare double @{function}(double)")
        place = self.code.spill(self)
        for offset in range(0, 8 * WIDTH, 8):
            result = self.code.value(
                f"call double @{function}(double {self.code.load_scalar(place, offset, 'double')})"
            )
            self.code.store_scalar(result, place, offset, "double")
        return self.code.load(place, 0, "double")

    def is_nan(self) -> Lanes:
        return self != self

    def of_lane(self, lane: int) -> Lanes:
        """One lane's value, in all of them."""
        picks = self.code.constant(lane)
        return self.code.lanes(self.element, f"shufflevector {self}, {self.type} undef, {picks}", self.is_signed)

    def as_mask(self) -> str:
        """Predicates as a scalar with a bit for each lane."""
        return self.code.value(f"bitcast {self} to i32")


def where(condition: Lanes, a: Lanes | float, b: Lanes | float) -> Lanes:
    """One of `a` and `b` may be a number."""
    typed = a if isinstance(a, Lanes) else b
    assert isinstance(typed, Lanes)
    return typed.code.lanes(typed.element, f"select {condition}, {typed.like(a)}, {typed.like(b)}", typed.is_signed)


def smaller(a: Lanes, b: Lanes | float) -> Lanes:
    """`a`, if either is NaN."""
    return where(a > b, b, a)


def larger(a: Lanes, b: Lanes | float) -> Lanes:
    """`a`, if either is NaN."""
    return where(a < b, b, a)


def clamped(x: Lanes, least: float, most: float) -> Lanes:
    return smaller(larger(x, least), most)


def active_mask(code: Code) -> Lanes:
    """A bit for each lane that runs the instruction."""
    return code.splat("%mask")


def has_own_bit(mask: Lanes) -> Lanes:
    return mask & mask.code.constant([1 << lane for lane in range(WIDTH)]) != 0
