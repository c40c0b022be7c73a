"""The flat form of an `Op`, as release 0.1.0 declared and read it: 22 fields, with names in lists and no roles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

from fkverify.declaring.cases import Cases
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.meaning import Argument, Meaning, Result, Role
from fkverify.records.cases import Case

FIELDS = (
    *("name", "inputs", "outputs", "differentiable", "options", "axes", "draft", "fill", "reference"),
    *("output_dtypes", "tensor_options", "discrete", "crossings", "samples", "large", "gpu_only", "huge"),
    *("targets", "ours", "cute", "cute_architectures", "dtypes", "target_dtypes", "pairwise", "home"),
)
_REQUIRED = FIELDS[:9]
_SIGNATURE = ("inputs", "outputs", "differentiable", "options", "output_dtypes", "tensor_options", "discrete")

Parts = tuple[Meaning, Cases, Catalogue]


def _output_dtypes(meaning: Meaning, output: str, dtype: str) -> tuple[str, ...]:
    return meaning.results[output].formats_in(Case(meaning.name, dtype, tensors={}, upstream={}))


def flatten(meaning: Meaning, cases: Cases, catalogue: Catalogue) -> dict[str, Any]:
    same = {field.name: getattr(part, field.name) for part in (meaning, cases, catalogue) for field in fields(part)}
    return {name: value for name, value in same.items() if name in FIELDS} | {
        "inputs": meaning.positional,
        "outputs": meaning.output_names,
        "differentiable": tuple(meaning.gradients),
        "options": meaning.defaults,
        "output_dtypes": partial(_output_dtypes, meaning),
        "tensor_options": meaning.optional_tensors,
        "discrete": tuple(output.name for output in meaning.outputs if output.role is Role.INDEX),
    }


def _signature(flat: dict[str, Any]) -> dict[str, Any]:
    def keyword(name: str, default: Any) -> Argument:
        if name not in flat.get("tensor_options", ()):
            return Argument(name, Role.OPTION, default=default)
        return Argument(name, optional=True, default=default, differentiable=name in flat["differentiable"])

    def output(name: str) -> Result:
        role = Role.INDEX if name in flat.get("discrete", ()) else Role.OUTPUT
        output_dtypes: Callable[[str, str], tuple[str, ...]] = flat.get("output_dtypes", lambda _, dtype: (dtype,))
        return Result(name, role, formats=lambda case: output_dtypes(name, case.dtype))

    inputs = (Argument(name, differentiable=name in flat["differentiable"]) for name in flat["inputs"])
    keywords = (keyword(name, default) for name, default in flat["options"].items())
    return {"arguments": (*inputs, *keywords), "outputs": tuple(map(output, flat["outputs"]))}


def parts(flat: dict[str, Any], base: Parts | None) -> Parts:
    """From flat fields alone, or from `base` with those changed, as `dataclasses.replace` asks."""
    if strange := [name for name in flat if name not in FIELDS]:
        raise TypeError(f"Op() got an unexpected keyword argument {strange[0]!r}")
    if base is None and (missing := [name for name in _REQUIRED if name not in flat]):
        raise TypeError(f"Op() needs `meaning` and `cases`, or else {', '.join(missing)}")
    if flat.keys() & set(_SIGNATURE):
        flat = flat | _signature((flatten(*base) if base else {}) | flat)

    def own(kind: Any) -> dict[str, Any]:
        return {field.name: flat[field.name] for field in fields(kind) if field.name in flat}

    if base is None:
        return Meaning(**own(Meaning)), Cases(**own(Cases)), Catalogue(**own(Catalogue))
    return replace(base[0], **own(Meaning)), replace(base[1], **own(Cases)), replace(base[2], **own(Catalogue))
