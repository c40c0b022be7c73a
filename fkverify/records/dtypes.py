"""The number formats, under their names in our files, in torch and in Triton's IR."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fkverify.errors import CannotVerify, unknown

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Format:
    """A number format, such as bf16 or int8."""

    name: str
    torch_name: str  # NumPy and ml_dtypes call it the same
    ir_name: str
    bits: int
    is_float: bool = True
    spellings: tuple[str, ...] = ()  # what people also type
    is_emulated: bool = True
    saturates: bool = False  # whether a GPU converts what is too large to the largest finite value

    @property
    def is_quantised(self) -> bool:
        """Whether it is an integer or has at most 8 bits. A cast to it is then an op's meaning, not a rounding."""
        return not self.is_float or self.bits <= 8


FORMATS = {
    format.name: format
    for format in (
        Format("fp64", "float64", "f64", bits=64),
        Format("fp32", "float32", "f32", bits=32, spellings=("f32", "float")),
        Format("bf16", "bfloat16", "bf16", bits=16),
        Format("fp16", "float16", "f16", bits=16, spellings=("f16", "half")),
        Format("float8_e4m3fn", "float8_e4m3fn", "f8E4M3FN", bits=8, saturates=True),
        Format("float8_e4m3fnuz", "float8_e4m3fnuz", "f8E4M3FNUZ", bits=8, saturates=True),
        Format("float8_e5m2", "float8_e5m2", "f8E5M2", bits=8, saturates=True),
        Format("float8_e5m2fnuz", "float8_e5m2fnuz", "f8E5M2FNUZ", bits=8, saturates=True),
        Format("float8_e8m0fnu", "float8_e8m0fnu", "f8E8M0FNU", bits=8, is_emulated=False),
        Format("int64", "int64", "i64", bits=64, is_float=False),
        Format("int32", "int32", "i32", bits=32, is_float=False),
        Format("int16", "int16", "i16", bits=16, is_float=False),
        Format("int8", "int8", "i8", bits=8, is_float=False),
        Format("bool", "bool", "i1", bits=1, is_float=False),
    )
}
FLOATS = ("fp32", "bf16", "fp16")  # those that a case may have, in the order of a report's columns
FP8 = tuple(name for name, format in FORMATS.items() if format.is_float and format.is_quantised)
TORCH_NAMES = {name: format.torch_name for name, format in FORMATS.items() if not format.is_quantised}
_SPELLINGS = {spelling: name for name, format in FORMATS.items() for spelling in (format.torch_name, *format.spellings)}


def short_name(dtype: object) -> str:
    """Our name for `torch.bfloat16`, "BFloat16" and so on. A dtype that the table lacks keeps torch's."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(name, name)


def is_quantised(name: str) -> bool:
    return FORMATS[name].is_quantised if name in FORMATS else name.startswith("uint")  # the IR has no unsigned types


def parse(dtype: object) -> str:
    if short_name(dtype) not in FLOATS:
        raise CannotVerify(unknown("dtype", str(dtype), FLOATS))
    return short_name(dtype)


def parse_all(wanted: object) -> list[str]:
    """The distinct short names of None, one dtype or several."""
    given = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    return [] if wanted is None else list(dict.fromkeys(map(parse, given)))


def torch_dtype(name: str) -> torch.dtype:
    import torch

    dtype = getattr(torch, TORCH_NAMES.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        raise CannotVerify(unknown("dtype", name, TORCH_NAMES))
    return dtype
