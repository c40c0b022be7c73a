from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify import Run, ops
from fkverify.emulation.ir import ttir
from fkverify.emulation.ir.offsets import narrow_offsets
from fkverify.hooks.launches import intercept
from fkverify.studies import _correct, growth, known_bugs, mutants
from fkverify.studies.mutants.operators import mutants as all_mutants
from fkverify.studies.mutants.trial import SURVIVED, MutantTrials

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.json"


def test_a_sample_of_mutants_is_caught(emulated):
    """The last of each operator in SwiGLU, or else in MoE's products. `fkverify study mutants` tries them all."""
    homes = ("_gating.", "moe._epilogues.", "moe._gemm._multiply", "swiglu._triton._")
    sample = {each.operator: each for home in homes for each in all_mutants() if each.name.startswith(home)}
    results = list(mutants.tried(MutantTrials(("swiglu", "gate_up", "moe"), "quick"), list(sample.values())))
    assert len({each.operator for each in results}) == 8 and not [each for each in results if each.verdict == SURVIVED]
    assert any(each.usual for each in results) and not all(each.usual for each in results)


def test_a_harmless_mutant_survives_and_every_excuse_names_a_mutant(emulated):
    by_name, excused = {each.name: each for each in all_mutants()}, mutants.equivalents()
    assert len(by_name) > 150 and set(excused) <= set(by_name)
    harmless = by_name["swiglu._triton.sigmoid_parts: change late digits: LOG2E_HIGH"]
    assert MutantTrials(("swiglu",), "quick").verdict(harmless, 30) == SURVIVED


@pytest.mark.parametrize("op", ops.NAMES)
def test_strict_passes_correct_versions(op):
    """Each on another sixteenth of the cases. `fkverify study false-alarms` has them all, on 20 seeds."""
    for shard, version in enumerate(_correct.versions(op).values()):
        fkverify.check(op, version, profile="quick", device="cpu", seed=1, shard=(shard + 1, 16)).assert_ok()


@triton.jit
def copy_rows(source, sink, stride, WIDE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    tl.store(sink + row * stride, tl.load(source + row))


@triton.jit
def copy_rows_in_turn(source, sink, stride, WIDE: tl.constexpr):
    for job in range(tl.program_id(0), 2, tl.num_programs(0)):
        row = job.to(tl.int64) if WIDE else job
        tl.store(sink + row * 3, tl.load(source + row))


@triton.jit
def copy_rows_of_vectors(source, sink, stride, WIDE: tl.constexpr):
    row = tl.program_id(0) % stride
    tl.store(sink + (row.to(tl.int64) if WIDE else row) * (stride // 8 * 8), tl.load(source + row))


@pytest.mark.parametrize(
    "kernel", [copy_rows, copy_rows_in_turn, copy_rows_of_vectors], ids=["one row", "persistent", "rounded stride"]
)
@pytest.mark.parametrize("wide", [False, True])
def test_a_32_bit_offset_is_found(kernel, wide):
    seen = []
    with intercept(lambda launch: seen.append(ttir.parse(launch.specialise().ttir()))):
        kernel[(2,)](torch.ones(2), torch.ones(6), 3, wide)
    assert len(narrow_offsets(seen[0])) == (not wide)


def test_exp2_changes_no_bit_of_cross_entropy(command):
    code, out, _ = command("study", "exp2")
    assert code == 0 and float(out.splitlines()[-1].split()[-2]) < 8 < float(out.splitlines()[-2].split()[-2])


def test_the_precision_study(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, _ = command("study", "router-precision")
    assert code == 0 and "TF32, truncated" in out


def test_a_loose_limit_shows(command, tmp_path):
    ours = next(row for row in Run.load(FORMAT_1).rows if row.target == "triton")
    row = replace(ours, sampled=0, rms=None, bias=None)
    for used, code in ((0.6, 0), (0.4, 1)):
        Run(rows=[replace(row, budget_used=used)]).save(tmp_path / "run.json")
        assert command("study", "tightness", tmp_path / "run.json")[0] == code


@pytest.mark.parametrize(("time_power", "memory_power", "code"), [(1, 1, 0), (2, 1, 1), (1, 2, 1)])
def test_quadratic_growth_shows(command, monkeypatch, time_power, memory_power, code):
    job = growth.Job("a job", "items", 1000, lambda size, folder: lambda: (size**time_power, size**memory_power))
    monkeypatch.setattr(growth, "jobs", lambda op: [job])
    monkeypatch.setattr(growth, "cost", lambda work: work())
    assert command("study", "growth")[0] == code


def test_every_job_of_the_growth_study_runs(tmp_path, emulated, monkeypatch):
    monkeypatch.setattr(growth, "_failing_run", lambda: Run.load(FORMAT_1))
    kinds = {job.name.rpartition(" ")[0]: job for job in growth.jobs(None)}  # of the ops, the last
    for job in kinds.values():
        results = []
        growth.cost(lambda: results.append(job.prepare(2, tmp_path)()))  # noqa: B023
        assert results[0] is not None and not getattr(results[0], "problems", None)
    assert len(kinds) == 5


def test_a_known_bug_is_told_from_other_findings():
    findings = Run.load(FORMAT_1).findings
    fault = next(each for each in known_bugs.FAULTS if each.needs == "up: is gate")
    assert not any(map(fault.matches, findings))
    assert fault.matches(replace(findings[0], kind="budget", output="d_up", needs=["up: is gate"]))


@pytest.mark.parametrize("arguments", [("nothing",), ("exp2", "swiglu"), ("mutants", "nothing"), ("tightness",)])
def test_bad_usage(command, arguments):
    code, _, error = command("study", *arguments)
    assert code == 2 and error.count("\n") == 1
