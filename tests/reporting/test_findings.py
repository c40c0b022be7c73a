"""Lines, warnings, merged findings and contracts, in the pages and at the gate."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from fkverify import Run
from fkverify.errors import CannotVerify
from fkverify.records.lines import Line
from fkverify.records.results import Finding, Relative
from fkverify.reporting import annotations, gate, render
from fkverify.reporting.known import Known

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.json"
SOURCE = ["def kernel(x):", "    acc = x.to(tl.bfloat16)  # <b>", "    return acc"]
LINE = Line(
    file="/venv/site-packages/my,kernels/attn.py",
    line=2,
    text=SOURCE[1].strip(),
    output="out",
    error=1e-3,
    share=0.72,
    kind="narrowing cast",
    note="50%\n::error::",
    source=SOURCE,
    source_start=1,
)


@pytest.fixture
def passing():
    run = Run.load(FORMAT_1)
    rows = [replace(row, relative=Relative(1.7e-3, 2e-3)) for row in run.rows if row.target == "triton"]
    return Run(rows=rows, checks=[check for check in run.checks if check.target == "triton"])


def failing(run, **more):
    row = run.rows[0]
    finding = Finding("budget", row.op, row.output, None, "too far", row.target, row.dtype, row.device, **more)
    return replace(run, findings=[finding], rows=[replace(row, budget_used=9.0, max_ulp=5e32) for row in run.rows])


def pages(run, folder):
    run.save(folder / "run.json")
    for name in ("report.html", "report.md"):
        render.write([folder / "run.json"], folder / name)
    written = [(folder / name).read_text() for name in ("report.html", "report.md")]
    return *written, render.comment(gate.decide(run), None)


def test_every_page_leads_with_pytorchs_error_and_has_the_warnings(passing, tmp_path):
    rows = [replace(row, budget_used=0.98, max_ulp=5e32) for row in passing.rows]
    warning = Finding("layout", "swiglu", "", None, "wrong on a strided gate")
    for page in pages(replace(passing, rows=rows, warnings=[warning]), tmp_path):
        assert all(words in page for words in ("0.85x", "1.7e-03", "emulated sm_90", "WARN  swiglu  wrong on a"))
        assert "98%" not in page and "e+32" not in page


def test_the_page_shows_the_source_with_the_share_beside_its_line(passing, tmp_path):
    html, *others = pages(failing(passing, lines=[LINE], also=["d_other"]), tmp_path)
    rows = re.findall(r'<tr( class=costly)?><td class="number">(.*?)</td><td class="number">(\d)</td><td>(.*?)<', html)
    assert [row[1:3] for row in rows] == [("", "1"), ("72%", "2"), ("", "3")] and rows[1][3].endswith("&lt;b&gt;")
    assert all("72%  attn.py:2  acc =" in page and ", d_other" in page for page in (html, *others))


def test_an_annotation_finds_an_installed_file_in_the_checkout_and_stays_one_command(passing, tmp_path):
    findings, file = failing(passing, lines=[LINE]).findings, tmp_path / "my,kernels" / "attn.py"
    (tmp_path / "attn.py").write_text("another\nfile\n")
    assert not annotations.commands(findings, tmp_path)
    file.parent.mkdir()
    file.write_text("\n".join(SOURCE))
    (command,) = annotations.commands(findings * 2, tmp_path).splitlines()
    assert command.startswith("::error file=my%2Ckernels/attn.py,line=2,title=fkverify%3A 72%25 of the error in out")
    assert "::narrowing cast; 50%25\\n::error::%0Abudget: too far" in command


def test_annotations_do_not_overwrite_a_run(command):
    assert command("gate", FORMAT_1, "--annotations", "absent.json")[0] == 2


def test_a_finding_in_several_outputs_is_one_at_the_gate_and_known_only_if_all_are(passing):
    first, *others = outputs = list(dict.fromkeys(row.output for row in passing.rows))
    run = failing(passing, also=others, also_in=[row.dtype for row in passing.rows])
    assert others and len(gate.decide(run).failures) == 1 < len(gate.decide(failing(passing)).failures)
    assert gate.decide(run, known=[Known("old", "budget", output=first)]).failures
    assert not gate.decide(run, known=[Known("old", "budget", output=outputs)]).failures


def test_an_error_that_grows_beside_pytorchs_fails(passing):
    worse = replace(passing, rows=[replace(row, relative=Relative(4e-3, 2e-3)) for row in passing.rows])
    assert "multiple of PyTorch's, from 0.85 to 2" in gate.decide(worse, passing).failures[0].message
    assert not gate.decide(passing, worse).failures


def under(run, contract, digest=0):
    return replace(run, checks=[replace(one, contract=contract, digest=one.digest + digest) for one in run.checks])


@pytest.mark.parametrize(
    ("tighter", "looser", "words"),
    [
        (None, {"strided": True, "deterministic": False, "empty": True}, "deterministic from True to False"),
        ({"strided": True}, {}, "strided from True to None"),
        ({}, {"empty": False}, "empty from None to False"),
        ({"in_place": ["x"]}, {"in_place": ["x", "y"]}, "in_place from"),
        ({}, {"keep": ["x"]}, "keep from"),
        ({}, {"approximates": 1e-3}, "approximates from 0.0 to 0.001"),
        ({}, {"in_place": ["x"]}, "in_place from None to ('x',)"),
        ({}, {"other_sizes": False}, "other_sizes from True to False"),
        ({}, {"like_example": True}, "like_example from False to True"),
        ({}, {"narrow": True}, "narrow from False to True"),
        ({"huge": True}, {}, "huge from True to None"),
        ({}, {"huge": False}, "huge from None to False"),
        ({"batch_invariant": True}, {}, "batch_invariant from True to False"),
    ],
)
def test_a_loosened_contract_fails_once_even_if_the_cases_changed(passing, tighter, looser, words):
    for digest in (0, 1):
        (finding,) = gate.decide(under(passing, looser, digest), under(passing, tighter)).failures
        assert finding.kind == "loosened" and words in finding.message
    assert not gate.decide(under(passing, tighter), under(passing, looser)).failures
    with pytest.raises(CannotVerify, match="its contract changed"):
        gate.decide(under(passing, tighter, 1), under(passing, looser))
