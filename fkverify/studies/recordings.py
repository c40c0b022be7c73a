"""Do the tensor cores' models give what real GPUs gave? The file holds rows of `d = a . b + c`, in fp32.

Its keys are `<arch>.<format>.<a|b|c|d>`, such as `sm_80.bf16.a`.
"""

from __future__ import annotations

from collections.abc import Mapping
from zipfile import BadZipFile

import numpy as np

from fkverify.emulation.arithmetic import tensor_core
from fkverify.emulation.arithmetic.formats import Array, unsigned
from fkverify.errors import CannotVerify, one_line
from fkverify.records import architectures, text
from fkverify.studies import Show

_ELEMENTS = {"fp16": "f16", "bf16": "bf16", "tf32": "f32", "e4m3": "f8E4M3FN", "e5m2": "f8E5M2"}


def _matches(recorded: Mapping[str, Array], name: str) -> Array:
    arch, format = name.split(".")
    a, b, c, d = (recorded[f"{name}.{part}"] for part in "abcd")
    hardware = architectures.load(arch).hardware
    rows, columns, addends = a[:, None, :], b[:, :, None], c[:, None, None]
    emulated = tensor_core.dot(rows, columns, addends, _ELEMENTS[format], "f32", "tf32", hardware.tensor_core)
    return np.asarray(unsigned(emulated.ravel()) == unsigned(d))


def study(file: str | None, show: Show) -> bool:
    if file is None:
        raise CannotVerify("this study needs an .npz file of recorded products")
    try:
        recorded = dict(np.load(file))
        matches = {name: _matches(recorded, name) for name in dict.fromkeys(key[:-2] for key in recorded)}
    except (OSError, BadZipFile, KeyError, ValueError) as error:
        raise CannotVerify(f"{file} holds no arrays named <arch>.<format>.<a|b|c|d>: {one_line(error)}") from None
    lines = [[name, str(same.size), str(same.sum())] for name, same in matches.items()]
    show(text.table(("recording", "outputs", "the same"), lines, left=1))
    return bool(matches) and all(same.all() for same in matches.values())
