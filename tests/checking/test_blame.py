"""An emulated accuracy finding carries the lines behind it."""

import inspect
from unittest import mock

import torch
import torch.nn.functional as F

import fkverify
from fkverify.checking import blame
from fkverify.records import text

X = torch.randn(16, 256, generator=torch.Generator().manual_seed(0))


def twice_rounded(gate, up):
    silu = F.silu(gate)
    return (silu.float() * up.float()).to(gate.dtype)


def test_the_lines_are_in_the_text_and_the_file_and_carry_their_function_once(checked, tmp_path):
    run = checked("swiglu", twice_rounded, device="cpu", json=tmp_path / "run.json")
    lines = next(found for found in fkverify.Run.load(tmp_path / "run.json").findings if found.output == "out").lines
    source, start = inspect.getsourcelines(twice_rounded)
    assert {line.line for line in lines} == {start + 1, start + 2} and lines[0].source_start == start
    assert [line.source for line in lines] == [[row.rstrip() for row in source], []]
    assert f"test_blame.py:{start + 1}  silu = F.silu(gate)" in text.summary(run)


def cumsum(x):
    return x.cumsum(1)


def narrow_cumsum(x):
    narrow = x.bfloat16()
    return narrow.float().cumsum(1)


def unshifted_softmax(x):
    powers = x.exp()
    return powers / powers.sum(1, keepdim=True)


def compare(kernel, reference, x=X, **options):
    return fkverify.compare(kernel, reference, (x,), profile="quick", device="cpu", **options)


def test_a_comparisons_finding_has_its_line_and_its_run_can_be_explained(command, tmp_path):
    (finding,) = compare(narrow_cumsum, cumsum, json=tmp_path / "run.json").findings
    assert finding.lines[0].text == "narrow = x.bfloat16()" and finding.lines[0].share > 0.99
    code, out, _ = command("explain", tmp_path / "run.json")
    assert code == 0 and "narrow = x.bfloat16()" in out


def test_a_nan_names_the_line_that_made_it():
    findings = compare(unshifted_softmax, lambda x: x.softmax(1)).findings
    (line,) = next(found for found in findings if found.kind == "nonfinite").lines
    assert "powers" in line.text and line.kind in ("overflow", "invalid operation")


def test_no_rounding_is_blamed_for_a_wrong_formula():
    (wrong,) = compare(lambda x: x.sin() * 1.1, torch.sin, X.bfloat16()).findings
    assert wrong.kind == "logic" and [line.kind for line in wrong.lines] == ["wrote the wrong elements"]
    clamped, *_ = compare(lambda x: x.clamp(-5000, 5000) / 3, lambda x: x / 3, X, budget="strict").findings
    assert not clamped.lines and any("rounding is not the cause" in note for note in clamped.notes)


def test_a_pass_explains_nothing():
    with mock.patch.object(blame.account, "of") as explained:
        compare(cumsum, cumsum).assert_ok()
    explained.assert_not_called()
