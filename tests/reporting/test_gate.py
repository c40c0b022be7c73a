import copy
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fkverify import Run
from fkverify.records.results import Finding, Gap, Worth
from fkverify.records.runs import merge

# Written by release 0.1.0. It must open whole in every later one, so it is never regenerated.
FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.json"
KNOWN = """\
[[known]]
kind = ["budget", "rms", "bias", "nonfinite"]
target = "torch"
dtype = "bf16"
reason = "eager rounds silu before the product"
"""


@pytest.fixture
def failing():
    return Run.load(FORMAT_1)


@pytest.fixture
def passing(failing):
    ours = {name: [each for each in getattr(failing, name) if each.target != "torch"] for name in ("rows", "checks")}
    return replace(failing, findings=[], **ours)


@pytest.fixture
def gate(tmp_path, command):
    def run(now, baseline=None, *options, known=None):
        now.save(tmp_path / "now.json")
        if baseline is not None:
            baseline.save(tmp_path / "before.json")
            options += ("--baseline", tmp_path / "before.json")
        if known:
            (tmp_path / "known.toml").write_bytes(known if isinstance(known, bytes) else known.encode())
            options += ("--known", tmp_path / "known.toml")
        code, out, error = command("gate", tmp_path / "now.json", *options)
        return code, out + error

    return run


def test_format_1_opens_whole(failing, tmp_path):
    def contained(old, new):
        if isinstance(old, dict):
            return all(contained(value, new[key]) for key, value in old.items() if key != "format")
        return all(contained(*pair) for pair in zip(old, new, strict=True)) if isinstance(old, list) else old == new

    failing.save(tmp_path / "again.json")
    assert contained(*(json.loads(path.read_text()) for path in (FORMAT_1, tmp_path / "again.json")))
    assert all([failing.rows, failing.findings, failing.audits, failing.sweeps, failing.not_covered])


def test_format_1_replays_to_the_same_findings(failing, command):
    code, out, _ = command("replay", FORMAT_1, "--device", "cpu")
    assert code == 1 and all(each.message in out for each in failing.findings[:1])


def test_an_unchanged_run_passes_and_a_finding_fails(gate, passing, failing):
    assert gate(passing, passing, "--margin", "0")[0] == 0
    code, out = gate(failing, passing)
    assert code == 1 and out.startswith("### fkverify: failed") and "ULP, budget 0.51" in out


def with_row(run, **changes):
    return replace(run, rows=[replace(run.rows[0], **changes), *run.rows[1:]])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run: with_row(run, budget_used=1.001), "100.1% of its limit"),
        (lambda run: with_row(run, square_sum=run.rows[0].square_sum * 2), "the RMS error from"),
        (lambda run: with_row(run, error_sum=run.rows[0].sampled << 20), "the bias from"),
        (lambda run: with_row(run, budget=replace(run.rows[0].budget, cond=9.0)), "loosened: cond from 1.0 to 9.0"),
        (lambda run: with_row(run, budget=replace(run.rows[0].budget, arithmetic="eager")), "loosened: arithmetic"),
        (lambda run: replace(run, rows=run.rows[1:]), "the baseline measures this"),
        (lambda run: replace(run, audits=[]), "the baseline audits this"),
        (lambda run: replace(run, sweeps=[]), "the baseline holds this sweep"),
        (lambda run: replace(run, sweeps=[replace(run.sweeps[0], max_ulp=1e3)]), "max ULP from"),
        (
            lambda run: replace(run, not_covered=[Gap("swiglu", "triton", "backward", "no grad_fn")]),
            "no longer covered",
        ),
    ],
)
def test_each_regression_fails(gate, passing, change, words):
    code, out = gate(change(copy.deepcopy(passing)), passing)
    assert code == 1 and words in out


def test_growth_is_judged_by_the_margin(gate, passing):
    before, now = with_row(passing, budget_used=0.5), with_row(passing, budget_used=0.6)
    assert (gate(now, before)[0], gate(now, before, "--margin", "0.1")[0], gate(before, now)[0]) == (0, 1, 0)


def test_a_tighter_budget_is_no_growth(gate, passing):
    tighter = with_row(passing, budget_used=0.9, budget=replace(passing.rows[0].budget, cond=0.5))
    assert gate(tighter, with_row(passing, budget_used=0.4))[0] == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run: Run(), "nothing was checked"),
        (lambda run: replace(run, complete=False), "incomplete"),
        (lambda run: replace(run, format=2), "has format 2"),
        (lambda run: replace(run, checks=[replace(run.checks[0], shards=2)]), "1 of the 2 shards"),
        (lambda run: replace(run, not_covered=[Gap("", "", "fp16", "lacking", blocking=True)]), "could not be checked"),
        (lambda run: replace(run, checks=[replace(run.checks[0], seed=5)]), "other cases"),
        (lambda run: replace(run, checks=[replace(run.checks[0], digest=5)]), "other cases"),
        (
            lambda run: replace(run, checks=[replace(run.checks[0], digest=5)], environment={"fkverify": "0.0.9"}),
            "fkverify 0.1.0 made them, and this run has 0.0.9",
        ),
        (
            lambda run: replace(run, sweeps=[], rows=[replace(r, device="NVIDIA H100") for r in run.rows]),
            "another kind of device",
        ),
    ],
)
def test_what_cannot_be_judged_exits_2(gate, passing, change, words):
    code, out = gate(change(passing), passing)
    assert code == 2 and words in out


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("[1]", "not a run file"),
        pytest.param(FORMAT_1.read_text()[:900], "cut off", id="cut"),
        pytest.param("[" * 100_000, "nested deeper than the limit of 32", id="nested"),
        pytest.param(FORMAT_1.read_text().replace('"cases": ', '"cases": "x", "_": ', 1), "unknown key '_'", id="key"),
    ],
)
def test_a_damaged_file_exits_2(tmp_path, command, content, words):
    (tmp_path / "run.json").write_text(content)
    for arguments in (["gate"], ["report", "-o", tmp_path / "report.md"]):
        code, _, error = command(*arguments, tmp_path / "run.json")
        assert code == 2 and words in error and error.count("\n") == 1


def test_an_endless_file_is_refused(command):
    assert "larger than the limit of 64 MiB" in command("gate", "/dev/zero")[2]


@pytest.mark.parametrize(
    "known", [KNOWN, b"\xef\xbb\xbf" + KNOWN.replace("bf16", "BFloat16").replace("\n", "\r\n").encode()]
)
def test_known_findings_are_accepted_and_stale_ones_reported(gate, failing, passing, known):
    code, out = gate(failing, known=known)
    assert code == 0 and "eager rounds silu" in out and "Stale" not in out
    code, out = gate(passing, known=known)
    assert code == 0 and "Stale entries" in out


def test_a_known_finding_covers_no_other(gate, failing):
    failing.findings.append(Finding("crash", "swiglu", "out", None, "boom", "torch", "bf16"))
    assert gate(failing, known=KNOWN)[0] == 1
    assert gate(replace(failing, findings=failing.findings[:-1]), known=KNOWN + 'needs = ["rank: 4"]')[0] == 1


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("dtype", "dtpye", "did you mean 'dtype'"),
        ('"rms"', '"rsm"', "unknown kind"),
        ("reason", "# ", "'reason' is missing"),
    ],
)
def test_a_mistyped_known_file(gate, failing, old, new, words):
    code, out = gate(failing, known=KNOWN.replace(old, new))
    assert code == 2 and words in out


def test_a_long_comment_still_fits(gate, passing):
    findings = [Finding("crash", "swiglu", "out", None, f"{n}" + "x" * 9000, "torch") for n in range(200)]
    code, out = gate(replace(passing, findings=findings))
    assert code == 1 and len(out) < 65536 and "200 findings" in out and "did not fit" in out


def test_text_that_the_locale_lacks_is_escaped(tmp_path):
    Run(findings=[Finding("crash", "swiglu", "out", None, "Zo\u00eb")]).save(tmp_path / "run.json")
    command = [sys.executable, "-m", "fkverify", "gate", tmp_path / "run.json"]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, env=environment, cwd=Path(__file__).parents[2])
    assert done.returncode == 1 and rb"Zo\xeb" in done.stdout


def test_merging_adds_up_rows_and_tells_the_rest_once(failing):
    first, again = (Gap("swiglu", "torch", "backward", reason) for reason in ("first", "again"))
    whole = merge([replace(failing, not_covered=[first]), replace(Run.load(FORMAT_1), not_covered=[again])])
    assert sum(row.elements for row in whole.rows) == 2 * sum(row.elements for row in failing.rows)
    assert (whole.findings, whole.audits, whole.sweeps) == (failing.findings, failing.audits, failing.sweeps)
    assert whole.not_covered == [first] and whole.findings and whole.audits and whole.sweeps


KNOWN_CRASH = '[[known]]\nkind = "crash"\nreason = "old code"\n'


def crashing(run, cases):
    crash = Finding("crash", "swiglu", "out", None, "boom", "triton", "bf16", "emulated")
    return replace(run, findings=[crash], rows=[replace(row, cases=cases) for row in run.rows if cases])


def test_a_failing_baseline_is_still_compared(gate, passing):
    before = crashing(with_row(passing, budget_used=0.2), 50)
    code, out = gate(passing, before)
    assert code == 1 and "as a share of its limit, from 0.2" in out


def test_a_waived_share_that_grows_fails(gate, passing):
    more = with_row(passing, waived=2 * passing.rows[0].waived)
    code, out = gate(more, passing)
    assert code == 1 and "coverage: the share of waived elements grew from 0.0812% to 0.162%" in out
    assert gate(passing, more)[0] == 0
    assert gate(more, crashing(passing, 50))[0] == 0  # a mended crash brings more cases


def test_a_pass_that_is_worth_less_fails(gate, passing):
    fine, next_step, coarse = (with_row(passing, worth=Worth(caught, 1.0, -1.0)) for caught in (3e-5, 5e-5, 1e-3))
    code, out = gate(coarse, fine)
    assert code == 1 and "loosened: a pass is worth less" in out and "from 3e-05 to 0.001" in out
    assert [gate(*pair)[0] for pair in ((next_step, fine), (fine, coarse), (coarse, passing))] == [0, 0, 0]


def test_loosely_bounded_elements_count_as_waived(gate, passing):
    code, out = gate(with_row(passing, loose=1000), passing)
    assert code == 1 and "the share of waived elements grew" in out


def test_fewer_cases_fail_under_a_known_crash(gate, passing):
    code, out = gate(crashing(passing, 40), crashing(passing, 50), known=KNOWN_CRASH)
    assert code == 1 and "coverage: 40 cases ran, and 50 in the baseline" in out
    code, out = gate(crashing(passing, 50), crashing(passing, 50), known=KNOWN_CRASH)
    assert code == 0 and "out: 50 of 57 cases" in out


@pytest.mark.parametrize("cases", [0, 3])
def test_a_known_crash_that_leaves_next_to_nothing_exits_2(gate, passing, cases):
    code, out = gate(crashing(passing, cases), known=KNOWN_CRASH)
    assert code == 2 and f"too little was measured of swiglu triton bf16 emulated: {cases} of 57 cases" in out


@pytest.mark.parametrize(("target", "expected"), [("triton", 0), ("refuses_all", 2)])
def test_a_refused_dtype_is_said_and_a_target_that_takes_none_exits_2(gate, passing, target, expected):
    passing.checks.append(replace(passing.checks[0], target=target, dtype="fp16"))
    passing.add_gap(Gap("swiglu", target, "dtype fp16", "no", "fp16", "emulated"))
    code, out = gate(passing)
    assert code == expected and f"swiglu {target} fp16 emulated: 0 of 57 cases" in out


def test_accepted_findings_do_not_verify_a_run(gate, failing):
    failing.add_gap(Gap("swiglu", "torch", "dtype fp16", "emulation lacks it", blocking=True))
    code, out = gate(failing, known=KNOWN)
    assert code == 2 and "could not be checked" in out


def test_a_target_that_gains_an_option_does_not_pass_uncompared(gate, passing):
    unnamed = Gap("swiglu", "triton", "option gate_multiplier", "the target's signature does not name it")
    before = replace(
        passing, checks=[replace(passing.checks[0], digest=5)], not_covered=[*passing.not_covered, unnamed]
    )
    code, out = gate(passing, before)
    assert code == 2 and "gained or lost option gate_multiplier" in out and "make a new baseline" in out
    code, out = gate(before, passing)
    assert code == 1 and "no longer covered" in out and "of 0 rows" in out and "**Not compared**" in out


def test_rows_whose_cases_are_not_known_are_not_compared(gate, passing):
    code, out = gate(replace(passing, checks=[]), passing)
    assert code == 2 and "does not say which cases" in out


def test_an_error_that_grew_past_its_budget_is_one_finding(gate, passing):
    worse = replace(passing.rows[0], budget_used=3.0)
    code, out = gate(replace(passing, rows=[worse, *passing.rows[1:]]), passing)
    assert code == 1 and "failed, 1 finding" in out and "300% of its limit" in out


def test_a_useless_baseline_hides_no_finding(gate, failing, passing):
    code, out = gate(failing, replace(passing, checks=[replace(passing.checks[0], seed=5)]))
    assert code == 1 and "ULP, budget" in out and "No error could be compared" in out and "other cases" in out


def test_the_comment_says_what_was_compared_and_what_was_not(gate, passing):
    code, out = gate(passing, replace(passing, rows=passing.rows[1:], sweeps=[]))
    assert code == 0 and "of 2 rows; the presence of 1 audit." in out
    assert "d_gate bf16 emulated: the baseline does not measure it" in out and "does not sweep it" in out
    assert "Not compared" not in gate(passing, passing)[1]


def test_a_tighter_budget_does_not_hide_growth(gate, passing):
    code, out = gate(with_row(passing, max_ulp=0.9, budget=replace(passing.rows[0].budget, cond=0.99)), passing)
    assert code == 1 and "max ULP from 0.511 to 0.9" in out and "because the budget changed" in out


def test_a_smaller_sweep_fails(gate, passing):
    code, out = gate(replace(passing, sweeps=[replace(passing.sweeps[0], inputs=1024)]), passing)
    assert code == 1 and "1,024 inputs were swept" in out


def test_what_another_release_may_not_have_counted_asks_for_a_new_baseline(gate, passing):
    gap = Gap("swiglu", "triton", "sizes past 4096", "not run")
    upgraded = {"environment": {**passing.environment, "fkverify": "0.2.0"}}
    assert gate(replace(passing, **upgraded), passing)[0] == 0
    for now in (replace(passing, not_covered=[*passing.not_covered, gap]), with_row(passing, loose=1000)):
        assert gate(now, passing)[0] == 1
        code, out = gate(replace(now, **upgraded), passing)
        assert code == 2 and "fkverify 0.1.0 made the baseline" in out and "make a new baseline" in out


@pytest.mark.parametrize(
    ("selectors", "words"),
    [
        ('op = "swigul"', "known 1: unknown op 'swigul'; did you mean 'swiglu'"),
        ('op = "swiglu"\noutput = "loss"', "unknown output 'loss'"),
        ('output = "d_gat"', "did you mean 'd_gate'"),
    ],
)
def test_a_known_entry_that_names_no_op_or_output(gate, passing, selectors, words):
    code, out = gate(passing, known=KNOWN + selectors)
    assert code == 2 and words in out


@pytest.mark.parametrize(
    "known",
    [
        KNOWN + 'op = "my_other_op"\noutput = "loss"',
        'other_ops = ["swigelu"]\n' + KNOWN + 'op = "swigelu"',
        '[[known]]\nkind = "input-modified"\nop = "swiglu"\noutput = "gate"\nreason = "mended since"',
    ],
)
def test_a_known_entry_for_another_run_is_only_stale(gate, passing, known):
    code, out = gate(passing, known=known)
    assert code == 0 and "Stale entries" in out
