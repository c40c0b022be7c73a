"""The faults that are known to be in Liger-Kernel 0.8.7, found with no knowledge of it."""

import importlib.metadata

import pytest

import fkverify


@pytest.fixture(autouse=True)
def _released_liger():
    pytest.importorskip("liger_kernel")
    if importlib.metadata.version("liger-kernel") != "0.8.7":
        pytest.skip("these are the faults of 0.8.7")


def found(run):
    return {(finding.kind, finding.output, *finding.needs) for finding in run.findings}


def test_cross_entropy():
    assert found(fkverify.check("cross_entropy", "liger", profile="ci", dtypes="fp32")) >= {
        ("layout", "d_logits", "logits layout: transposed"),
        ("nonfinite", "loss", "values: masked start"),
        ("budget", "loss", "values: far offset"),
        ("input-modified", "logits"),
    }


def test_swiglu():
    faults = found(fkverify.check("swiglu", "liger", profile="quick", dtypes=["fp32", "fp16"]))
    assert ("budget", "d_gate", "up: is gate") in faults
    assert ("nonfinite", "out", "values: large", "down_multiplier: 0.01") in faults
    assert any("up: one row" in fault for fault in faults)


def test_the_audit_passes_swiglu_in_both_views():
    run = fkverify.audit("swiglu", "liger", arch="sm_103", profile="quick")
    run.assert_ok()
    tiled = {(each.view, each.kernel) for each in run.audits if each.kernel.endswith("_tiled")}
    assert tiled == {
        (view, f"_swiglu_{way}_kernel_tiled") for view in ("launch", "inductor") for way in ("forward", "backward")
    }
