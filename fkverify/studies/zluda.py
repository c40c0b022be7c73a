"""Does the PTX machine pass another implementation's tests? The folder is `ptx/src/test/spirv_run` of ZLUDA."""

from __future__ import annotations

import math
import re
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core.ptx_launch import PtxLaunch
from fkverify.emulation.ptx import launcher, symbols
from fkverify.errors import CannotVerify, EmulationUnsupported, KernelFault, LaunchRefused, one_line
from fkverify.records import architectures
from fkverify.studies import Show
from fkverify.studies._trials.trial import bits

_TEST = re.compile(r"^test_ptx(_warp|_with_32)?!\(\s*(\w+),\s*(.*?)\);", re.MULTILINE | re.DOTALL)
_TYPE = re.compile(r"[iuf](?:8|16|32|64)\b")
_NAMED = {"NAN": math.nan, "NEG_INFINITY": -math.inf, "INFINITY": math.inf, "PI / 2": math.pi / 2, "PI": math.pi}
_SHARED, _WARPS_THREADS = 1024, 64  # as its harness launches them
_SLACK = 4096  # bytes: some tests go past their arrays, into what CUDA allocates


class _Expectation(NamedTuple):
    name: str
    given: Array | None
    wanted: Array


def _dtype(texts: list[str]) -> np.dtype[Any]:
    """Of a Rust array: the first type that it names, or that of bare literals."""
    for text in texts:
        match = _TYPE.search(text.replace("f16::NAN.to_bits", "u16"))
        if match and not (match[0][0] == "f" and text.startswith("0x")):  # there, the f is a digit
            return np.dtype(f"{match[0][0]}{int(match[0][1:]) // 8}")
    return np.dtype(np.float64 if any("." in text for text in texts) else np.int32)


def _number(text: str, dtype: np.dtype[Any]) -> Any:
    if "to_bits" in text:
        return np.float16(math.nan).view(np.uint16)
    if call := re.search(r"from_(bits|f\d+)\((.*)\)", text):
        is_bits = call[1] == "bits"
        return np.array(int(call[2], 0), f"u{dtype.itemsize}").view(dtype) if is_bits else float(call[2])
    if limit := re.search(r"(?i)::(min|max)", text):
        return getattr(np.iinfo(dtype), limit[1].lower())
    if named := [value for name, value in _NAMED.items() if name in text]:
        return named[0]
    digits = re.sub(r"[iu]\d+$" if dtype.kind != "f" else r"f\d+$", "", text).replace("_", "")
    return float(digits) if dtype.kind == "f" else int(digits, 0 if digits.lstrip("-")[1:2].isalpha() else 10)


def _array(text: str) -> Array:
    items, _, count = text.partition(";")
    texts = [each.strip() for each in items.split(",") if each.strip()] * int(count or 1)
    dtype = _dtype(texts)
    return np.array([_number(each, dtype) for each in texts], dtype)


def _expectations(index: str) -> Iterator[tuple[str, list[str]]]:
    for _, name, arrays in _TEST.findall(re.sub(r"//.*", "", index)):
        yield name, re.findall(r"\[([^\[\]]*)\]", arrays)


def _tensor(values: Array) -> torch.Tensor:
    return torch.frombuffer(bytearray(values.tobytes() + bytes(_SLACK)), dtype=torch.uint8)


def _ending(test: _Expectation, ptx: str) -> tuple[str, str]:
    out = _tensor(np.zeros_like(test.wanted))
    tensors = ({} if test.given is None else {"input": _tensor(test.given)}) | {"output": out}
    pointers = [struct.pack("Q", each.data_ptr()) for each in (*tensors.values(), out)]
    launch = PtxLaunch(
        ptx=ptx,
        entry=test.name,
        grid=(1, 1, 1),
        block=(_WARPS_THREADS if test.given is None else 1, 1, 1),
        parameters=tuple(pointers[: len(symbols.load(ptx).parsed.functions[test.name].parameters)]),
        tensors=tensors,
        dynamic_shared=_SHARED,
    )
    try:
        launcher.run(launch, architectures.load("sm_90"))
    except EmulationUnsupported as error:
        return "need what emulation lacks", one_line(error)
    except (KernelFault, LaunchRefused) as error:
        return "are reported as faulty", one_line(error)
    got = out.numpy()[:-_SLACK].view(test.wanted.dtype)
    at = (same := bits(got) == bits(test.wanted)).argmin()
    return ("pass", "") if same.all() else ("differ", f"result {at} is {got[at]}, and should be {test.wanted[at]}")


def study(folder: str | None, show: Show) -> bool:
    if folder is None or not (index := Path(folder, "mod.rs")).is_file():
        raise CannotVerify(f"this study needs ZLUDA's folder ptx/src/test/spirv_run, and was given {folder or 'none'}")
    counts = Counter[str]()
    for name, texts in _expectations(index.read_text()):
        try:
            *given, wanted = map(_array, texts)
        except ValueError:
            ending, reason = "have values that this study cannot read", "its values are computed"
        else:
            test = _Expectation(name, given[0] if given else None, wanted)
            ending, reason = _ending(test, Path(folder, f"{name}.ptx").read_text())
        counts[ending] += 1
        if reason:
            show(f"{name}: {reason}")
    for ending, count in counts.most_common():
        show(f"{count:>5} {ending}")
    return counts["pass"] > 0 and not counts["differ"]
