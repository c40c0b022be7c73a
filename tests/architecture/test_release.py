"""Programs that were written against release 0.1.0 keep working."""

import dataclasses
import importlib
import pickle
from pathlib import Path

import pytest
import torch

import fkverify
from fkverify import _moved

LINES = (Path(__file__).parents[1] / "data" / "names-0.1.0.txt").read_text().splitlines()[1:]
NAMES = {module: names for module, *names in map(str.split, LINES)}


@pytest.mark.parametrize("path", NAMES)
def test_every_path_still_has_every_name(path):
    needs = {"fkverify.targets.quack": "quack", "fkverify.targets.liger": "liger_kernel"}.get(path)
    if needs and importlib.util.find_spec(needs) is None:
        assert importlib.util.find_spec(path)
        return
    module = importlib.import_module(path)
    assert not [name for name in NAMES[path] if not hasattr(module, name)]
    assert module is importlib.import_module(_moved.MODULES.get(path, path))


def test_old_paths_serve_as_attributes_and_in_pickles():
    assert fkverify.context is importlib.import_module("fkverify.storing.context")
    assert pickle.loads(b"cfkverify.runs\nFinding\n.").__module__ == "fkverify.records.results"
    with pytest.raises(ImportError):
        from fkverify.runs import nothing  # noqa: F401


def declared_by_hand():
    from fkverify.cases import Recipe
    from fkverify.op import Axis, Draft, Op

    from fkverify import regimes
    from fkverify.references.model import Exact, Piece

    def draft(choice, dtype, most):
        seen.append((choice["seed"], choice.get("sample"), choice.get("large")))
        shape = [choice["n"]]
        return Draft({"x": Recipe.of(shape, dtype)}, {"out": shape}, {"factor": choice["factor"]})

    def reference(call):
        x, factor = call.arguments["x"].double(), call.arguments["factor"]
        for name, value in ({"out": x} | ({"d_x": call.upstream["out"].double()} if call.upstream else {})).items():
            yield Piece(name, (), Exact(value * factor, (value * factor).abs()))

    def fill(case, rng):
        return {"x": regimes.draw("normal", rng, case.tensors["x"].shape, case.dtype)}

    seen, axes = [], {"n": Axis("size", (1, 64), usual=64), "factor": Axis("option", (2.0, 3.0))}
    return Op(
        "scale", ("x",), ("out",), ("x",), {"factor": 2.0}, axes, draft, fill, reference, samples=[{"n": 4096}]
    ), seen


def test_an_op_in_the_flat_form_is_checked_read_and_replaced():
    op, seen = declared_by_hand()
    assert fkverify.check(op, lambda x, factor=2.0: x * factor, profile="quick", dtypes="fp32").ok
    assert (0, True, None) in seen
    assert (op.inputs, op.differentiable, op.options, op.output_dtypes("out", "bf16")) == (
        ("x",),
        ("x",),
        {"factor": 2.0},
        ("bf16",),
    )
    forward = dataclasses.replace(op, differentiable=(), samples=[], targets={"torch": torch.neg})
    assert (forward.differentiable, forward.samples, forward.axes, forward.name) == ((), [], op.axes, "scale")
    assert not fkverify.check(forward, "torch", profile="quick", dtypes="fp32").ok
    with pytest.raises(TypeError, match="needs `meaning` and `cases`"):
        fkverify.Op(name="half")


def test_a_choice_still_takes_its_released_words():
    from fkverify.generate import Space

    from fkverify import ops, profiles

    space = Space(ops.load("swiglu"), (), "bf16", profiles.load("quick"), 0)
    case = space.case({**space.usual({"sample": True, "rows": 257, "columns": 4096}), "seed": 3})
    assert (case.sample, case.seed, case.tensors["gate"].shape) == (True, 3, [257, 4096])
