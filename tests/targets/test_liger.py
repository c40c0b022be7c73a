"""The faults that are known to be in Liger-Kernel 0.8.7, found with no knowledge of it."""

import importlib.metadata
import importlib.util
import inspect
import runpy
import sys

import pytest

import fkverify


@pytest.fixture(autouse=True)
def _released_liger():
    pytest.importorskip("liger_kernel")
    if importlib.metadata.version("liger-kernel") != "0.8.7":
        pytest.skip("these are the faults of 0.8.7")


def found(run):
    return {(finding.kind, finding.output, *finding.needs) for finding in run.findings}


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"logits layout": "transposed"}, ("layout", "d_logits", "logits layout: transposed")),
        ({"values": "masked start", "classes": 32770, "rows": 2}, ("nonfinite", "loss", "values: masked start")),
        ({"values": "far offset"}, ("budget", "loss", "values: far offset")),
        ({}, ("input-modified", "logits")),
    ],
)
def test_cross_entropy(checked, settings, fault):
    assert fault in found(checked("cross_entropy", "liger", settings, "fp32"))


@pytest.mark.parametrize(
    ("settings", "dtype", "fault"),
    [
        ({"up": "is gate"}, "fp32", ("budget", "d_gate", "up: is gate")),
        (
            {"values": "large", "down_multiplier": 0.01},
            "fp16",
            ("nonfinite", "out", "values: large", "down_multiplier: 0.01"),
        ),
    ],
)
def test_swiglu(checked, settings, dtype, fault):
    assert fault in found(checked("swiglu", "liger", settings, dtype))


def test_swiglu_on_shapes_that_do_not_match(checked):
    assert any("up: one row" in fault for fault in found(checked("swiglu", "liger", {"up": "one row"}, "fp32")))


def test_the_audit_passes_swiglu_in_both_views():
    run = fkverify.audit("swiglu", "liger", arch="sm_103", profile="quick")
    run.assert_ok()
    tiled = {(each.view, each.kernel) for each in run.audits if each.kernel.endswith("_tiled")}
    assert tiled == {
        (view, f"_swiglu_{way}_kernel_tiled") for view in ("launch", "inductor") for way in ("forward", "backward")
    }


def test_a_release_that_lacks_one_kernel_still_gives_the_others(monkeypatch):
    importlib.import_module("liger_kernel.ops")
    monkeypatch.setitem(sys.modules, "liger_kernel.ops.fused_add_rms_norm", None)
    liger = runpy.run_path(importlib.util.find_spec("fkverify.targets.liger").origin)
    assert list(inspect.signature(liger["swiglu"]).parameters)[:2] == ["a", "b"]
    with pytest.raises(fkverify.CannotVerify, match="Liger's fused_add_rms_norm cannot be imported"):
        liger["add_rms_norm"](None, None, None)
