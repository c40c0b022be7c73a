"""Every property has a kernel here that breaks it."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify import ops
from fkverify.declaring.choice import Extent
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.records import profiles, text
from fkverify.records.cases import LAYOUTS
from fkverify.records.runs import merge

FIRST_CASE = (0, 999)  # a shard
SAMPLE = {"settings": ops.load("swiglu").cases.samples[0], "extent": Extent.SAMPLE}


def check(target, op="swiglu", dtype="bf16", **options):
    return fkverify.check(op, target, profile="quick", dtypes=dtype, **options)


def wide(gate, up):
    return torch.nn.functional.silu(gate.double()) * up.double()


def right(gate, up):
    return wide(gate, up).to(gate.dtype)


def kinds(run):
    return {(finding.kind, finding.output) for finding in run.findings}


def test_a_right_kernel_passes_and_its_gaps_are_listed():
    run = check(lambda gate, up: right(gate, up).detach(), shard=FIRST_CASE)
    run.assert_ok()
    expected = {"option gate_multiplier", "option down_multiplier", "backward"}
    assert {gap.what for gap in run.not_covered} == expected | (set() if torch.cuda.is_available() else {"GPU kernels"})


def rounds_twice(gate, up):
    return torch.nn.functional.silu(gate) * up


def truncates(gate, up):
    return (wide(gate, up).float().detach().view(torch.int32) & -65536).view(torch.float32).bfloat16()


def unstable(gate, up):
    e = gate.float().exp()
    return (gate.float() * e / (1 + e) * up).to(gate.dtype)


def overwrites(gate, up):
    out = right(gate.clone(), up.clone())
    gate.data[..., :1].zero_()
    return out


def crashes_on_wide_rows(gate, up):
    return right(gate, up)[..., [][0]] if gate.shape[-1] > 1000 else right(gate, up)


_calls = itertools.count()


def mirrors_strided_rows(gate, up):
    return right(gate if gate.is_contiguous() else gate.flip(-1), up)


def wavers(gate, up):
    return (wide(gate, up) * (1 + next(_calls) % 2 * 1e-5)).to(gate.dtype)


@pytest.mark.parametrize(
    ("target", "case", "kind", "output"),
    [
        (rounds_twice, {}, "budget", "out"),
        (rounds_twice, SAMPLE, "rms", "out"),
        (truncates, SAMPLE, "bias", "out"),
        (unstable, {"settings": {"values": "large"}}, "nonfinite", "out"),
        (lambda gate, up: right(gate, up).nan_to_num(), {"settings": {"values": "not finite"}}, "nonfinite", "out"),
        (lambda gate, up: right(gate, up).flatten(), {}, "shape", "out"),
        (lambda gate, up: None, {}, "shape", "out"),
        (lambda gate, up: right(gate, up.detach()), {}, "shape", "d_up"),
        (lambda gate, up: wide(gate, up).float(), {}, "dtype", "out"),
        (overwrites, {}, "input-modified", "gate"),
        (mirrors_strided_rows, {"settings": {"gate layout": "transposed"}}, "layout", "out"),
        (wavers, SAMPLE, "nondeterministic", "out"),
        (crashes_on_wide_rows, {"settings": {"columns": 1025}}, "crash", "out"),
    ],
)
def test_each_fault_is_found(checked, target, case, kind, output):
    run = checked("swiglu", target, **case)
    assert (kind, output) in kinds(run) and run.exit_code == 1
    with pytest.raises(AssertionError, match=f"{kind}: "):
        run.assert_ok()


@triton.jit
def _kernel(gate, up, out, count, stored):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(gate + i, i < count).to(tl.float32)
    tl.store(out + i, x * tl.sigmoid(x) * tl.load(up + i, i < count), i < stored)


def triton_swiglu(extra):
    def swiglu(gate, up):
        gate, up = (each.contiguous() for each in torch.broadcast_tensors(gate, up))
        out = torch.empty_like(gate)
        _kernel[(triton.cdiv(out.numel(), 256),)](gate, up, out, out.numel(), out.numel() + extra)
        return out

    return swiglu


@pytest.mark.parametrize(
    ("extra", "found"), [(0, set()), (-1, {("unwritten", "out")}), (1, {("out-of-bounds", "out")})]
)
def test_every_element_is_written_and_no_other(checked, extra, found):
    assert kinds(checked("swiglu", triton_swiglu(extra))) == found


def test_a_store_between_an_inputs_rows_is_seen(checked):
    def scribbles(gate, up):
        if gate.dim() == 2 and len(gate) > 1 and gate.stride(0) > gate.shape[1] * gate.stride(1) > 0:
            gate.data.as_strided((1,), (1,), gate.storage_offset() + gate.stride(0) - 1).zero_()
        return right(gate, up)

    for dtype in ("fp16", "fp32", "bf16"):
        assert kinds(checked("swiglu", scribbles, {"gate layout": "sliced"}, dtype)) == {("out-of-bounds", "out")}


def test_distinct_faults_are_all_reported_and_shrunk():
    def two_faults(gate, up, gate_multiplier=1.0, down_multiplier=1.0):
        out = wide(gate.double() * abs(gate_multiplier), up) * down_multiplier
        return (out * 2 if gate.dim() == 4 else out).to(gate.dtype)

    found = [
        each
        for each in check(two_faults).findings
        if (each.output, each.kind) in {("out", "budget"), ("out", "layout")}
    ]
    assert {tuple(each.needs) for each in found} == {("gate_multiplier: -1.3",), ("rank: 4",)}
    assert all(each.case.tensors["gate"].shape[-2:] == [1, 1] for each in found)


@pytest.mark.parametrize("op", ["swiglu", "cross_entropy"])
def test_relaxed_admits_eager_pytorch_and_strict_does_not(op):
    check("torch", op, dtype=None, budget="relaxed", shard=(0, 3)).assert_ok()
    assert "passes at --budget relaxed" in text.summary(check("torch", op, shard=FIRST_CASE))


def test_strict_admits_a_plain_stable_cross_entropy():
    def stable(logits, target, reduction="mean"):
        z = logits.float() - logits.detach().float().amax(1, keepdim=True)
        rest = z.exp().scatter(1, z.argmax(1, keepdim=True), z.amax(1, keepdim=True) * 0).sum(1)
        loss = (rest.log1p() - z.gather(1, target[:, None])[:, 0]).detach()
        return loss if reduction == "none" else getattr(loss, reduction)()

    check(stable, "cross_entropy", dtype=None).assert_ok()


def test_a_clean_refusal_is_not_covered():
    def choosy(gate, up):
        if gate.dtype == torch.float16:
            raise TypeError("no fp16 here")
        assert gate.is_contiguous()
        return right(gate, up)

    run = check(choosy, dtype=["fp16", "bf16"])
    run.assert_ok()
    assert {"dtype fp16", "gate layout transposed"} <= {gap.what for gap in run.not_covered}
    assert check(choosy, dtype="fp16").exit_code == 2


def test_a_target_that_always_raises_has_crashed():
    def broken(gate, up):
        raise RuntimeError("boom")

    assert kinds(check(broken, shard=FIRST_CASE)) == {("crash", "out")}


def test_a_target_that_insists_on_a_gpu_is_not_verified():
    def picky(gate, up):
        return torch.empty(gate.shape, device="cuda:99")

    with pytest.raises(fkverify.CannotVerify, match="insists on a GPU"):
        check(picky, device="cpu")


def test_a_feature_that_emulation_lacks_is_never_a_pass():
    def partly(gate, up):
        if gate.dtype == torch.float16:
            raise fkverify.errors.EmulationUnsupported("emulation lacks this")
        return right(gate, up)

    run = check(partly, dtype=["bf16", "fp16"], shard=FIRST_CASE)
    assert run.rows and not run.findings and run.exit_code == 2


def space(name, profile="ci", seed=0):
    op = ops.load(name)
    return Space(op, tuple(op.meaning.defaults), "bf16", profiles.load(profile), seed)


@pytest.mark.parametrize("name", ops.NAMES)
def test_ci_is_deterministic_and_tries_every_value_of_every_axis(name):
    ci = space(name)
    choices = ci.choices()
    assert choices == space(name).choices() != space(name, seed=1).choices()
    cases = [ci.case(choice) for choice in choices]
    digests = {case.digest() for case in cases}
    for axis_name, axis in ci.axes.items():
        assert all(ci.case(ci.usual({axis_name: value})).digest() in digests for value in axis.values)
    assert {case.tensors[ops.load(name).meaning.positional[0]].layout for case in cases} >= set(LAYOUTS)


def test_ci_has_every_combination_of_cross_entropys_options():
    def combination(c):
        on = c["weight"], c["ignore_index"][1], c["label_smoothing"], c["softcap"], c["lse_square_scale"]
        return c["reduction"], *map(bool, on)

    assert len(set(map(combination, space("cross_entropy").choices()))) == 3 * 2**5


def test_a_seed_gives_the_same_bits_in_every_release():
    case = space("swiglu").case(space("swiglu").usual())
    assert materialise(ops.load("swiglu"), case)["gate"][0, :3].tolist() == [5.28125, 1.203125, 2.9375]


def test_deep_goes_on_searching(monkeypatch):
    monkeypatch.setitem(
        profiles.PROFILES, "deep", profiles.Profile("deep", 1 << 10, drawn=2, searched=30, abridged=True)
    )
    run = fkverify.check("swiglu", right, profile="deep", dtypes="fp32")
    assert run.ok and max(row.cases for row in run.rows) >= run.checks[0].cases + 25


def test_a_merged_environment_names_every_gpu_and_no_missing_version():
    emulated = fkverify.check("swiglu", right, arch=["sm_89", "sm_80"], dtypes="bf16", profile="quick", shard=(0, 20))
    real = fkverify.Run(environment={"device": "NVIDIA H200", "driver": "580"})
    for whole in (merge([real, emulated]), merge([emulated, real])):
        assert whole.environment["device"] == "NVIDIA H200, emulated sm_80, emulated sm_89"
        assert whole.environment["driver"] == "580"


def test_shards_merge_to_the_whole():
    whole = check(right)
    whole.assert_ok()
    assert merge(check(right, shard=(i, 3)) for i in (2, 0, 1)).rows == merge([whole]).rows
