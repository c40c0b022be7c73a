"""The names of dtypes in files and on the command line."""

from fkverify.errors import CannotVerify
from fkverify.schema import unknown

FLOATS = ("fp32", "bf16", "fp16")
TORCH_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_SPELLINGS = {"f32": "fp32", "float": "fp32", "f16": "fp16", "half": "fp16"} | {v: k for k, v in TORCH_NAMES.items()}


def short_name(dtype: object) -> str:
    """ "bf16" for `torch.bfloat16`, "BFloat16" and so on. Other dtypes keep torch's name."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(name, name)


def is_quantised(name: str) -> bool:
    """Integers, and floats of 8 bits or fewer: a cast to one is an op's meaning, and not a rounding."""
    return name not in TORCH_NAMES and not name.startswith("complex")


def parse(dtype: object) -> str:
    if short_name(dtype) not in FLOATS:
        raise CannotVerify(unknown("dtype", str(dtype), FLOATS))
    return short_name(dtype)
