import re
from types import SimpleNamespace

import pytest
import torch

import fkverify
from fkverify.kernels import _host
from fkverify.kernels.cross_entropy import _backends, _launch, _op, cross_entropy, cross_entropy_and_grad
from fkverify.kernels.cross_entropy._options import CallOptions
from fkverify.references import cross_entropy as reference


def test_the_ptx():
    pytest.importorskip("cutlass")
    from fkverify.targets.ours_cute import cross_entropy as compiled

    _, ptx, _ = next(compiled("sm_90"))
    assert all(word in ptx for word in ("cp.async.bulk", "st.async", "ld.shared.v4", "__assertfail"))
    assert re.search(r"st\.global\S*\.v4", ptx) and ".f64" not in ptx
    assert not list(compiled("sm_100"))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("few_rows", [False, True])
def test_a_cluster_holds_its_whole_row(few_rows, size):
    pytest.importorskip("cutlass")
    from fkverify.kernels.cross_entropy import _cute

    for classes in (*range(1, 600), *range(600, _backends.LONGEST_ROW // size, 997), _backends.LONGEST_ROW // size):
        blocks, threads, share = _cute.tiling(few_rows, classes, size)
        assert blocks * share * 16 >= classes * size and _cute.PART_OFFSET + 16 * share <= 227 << 10
        assert blocks <= _cute.MOST_BLOCKS and threads in range(32, _cute.MOST_THREADS + 1, 32)


def test_more_blocks_than_a_grid_has_are_refused(emulated):
    pytest.importorskip("cutlass")
    from fkverify.kernels.cross_entropy import _cute

    logits = torch.empty(2**28 + 1, 128256, device="meta")
    with pytest.raises(ValueError, match="more blocks than"):
        _cute.forward(_launch.LossProblem(logits, None, None, CallOptions(-100, "mean", 0.0, None, 0.0)), None, None)


def test_a_formula_cannot_branch_on_a_value():
    pytest.importorskip("cutlass")
    from fkverify.kernels._cute_formulas import Scalar

    with pytest.raises(TypeError, match=r"use tl\.where"):
        bool(Scalar(1.0))


@pytest.fixture
def chooses_cute(monkeypatch):
    def choose(work, backend="auto", gpu=("sm_90", 132), shape=(8192, 32000), step=1, weight=None):
        monkeypatch.setattr(_host, "gpu_architecture", lambda index: gpu[0])
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=gpu[1])
        )
        logits = SimpleNamespace(
            shape=shape, is_cuda=True, element_size=lambda: 4, get_device=int, stride=lambda _: step
        )
        problem = _launch.LossProblem(logits, None, weight, CallOptions(-100, "mean", 0.1, None, 0.0, backend))
        return _backends.choose(problem, work) is not _launch

    for name in ("is_whole_hopper", "_gpu_multiprocessors"):
        monkeypatch.setattr(_host, name, getattr(_host, name).__wrapped__)
    monkeypatch.setattr(_host, "cute_module", lambda folder: SimpleNamespace())
    return choose


@pytest.mark.parametrize(
    ("change", "refusal"),
    [({"gpu": ("sm_100", 148)}, "is for Hopper"), ({"shape": (8, 2**19 + 1)}, "holds rows of up to")],
)
def test_where_it_cannot_run(chooses_cute, change, refusal):
    assert not chooses_cute("fused", **change) and not chooses_cute("fused", "triton")
    with pytest.raises(ValueError, match=refusal):
        chooses_cute("fused", "cute", **change)


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        ({}, "forward backward fused"),
        ({"gpu": ("sm_90", 16)}, ""),
        ({"shape": (8192, 2047)}, ""),
        ({"shape": (8192, 128256)}, "backward fused"),
        ({"shape": (64, 128256)}, "forward backward fused"),
        ({"step": 2}, "fused"),
        ({"weight": "a tensor"}, "fused"),
    ],
)
def test_the_passes_that_auto_gives_it(chooses_cute, change, passes):
    assert [work for work in ("forward", "backward", "fused") if chooses_cute(work, **change)] == passes.split()


def test_without_cute_dsl(device, monkeypatch):
    monkeypatch.setattr(_host, "cute_module", lambda folder: "No module named 'cutlass'")
    logits, target = torch.ones(2, 4, device=device), torch.zeros(2, dtype=torch.long, device=device)
    assert cross_entropy(logits, target) == cross_entropy(logits, target, backend="triton")
    with pytest.raises(ImportError, match=r'pip install "\.\[cute\]"'):
        cross_entropy(logits, target, backend="cute")


def assert_within_budget(gradient, logits, target):
    for name, where, exact in reference.evaluate(logits, target, d_loss=logits.new_ones(())):
        if name == "d_logits":
            fkverify.assert_ulp(gradient[where], exact.value, 8 if logits.dtype == torch.float32 else 0.51)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(2100, 50257), (600, 262144), (130, 2**19), (70000, 9)], ids=str)
def test_more_clusters_than_the_gpu_holds_at_once(shape, dtype):
    logits, target = (
        3 * torch.randn(shape, device="cuda", dtype=dtype),
        torch.randint(shape[1], shape[:1], device="cuda"),
    )
    target[1::7] = -100
    loss = cross_entropy(logits.requires_grad_(), target, backend="cute")
    (gradient,), logits = torch.autograd.grad(loss, logits), logits.detach()
    assert_within_budget(gradient, logits, target)
    again, written = cross_entropy_and_grad(logits, target, inplace=True, backend="cute")
    assert again == loss and torch.equal(written, gradient)


@pytest.mark.hopper
@pytest.mark.parametrize(("forward", "backward"), [("cute", "triton"), ("triton", "cute")])
def test_one_backends_state_serves_the_other(forward, backward):
    logits, target = 3 * torch.randn(9, 50257, device="cuda"), torch.randint(50257, (9,), device="cuda")
    first, second = (CallOptions(-100, "mean", 0.0, None, 0.0, name) for name in (forward, backward))
    _, state = _op.forward(logits, target, None, first)
    assert_within_budget(_op.backward(logits, target, None, state, logits.new_ones(()), second), logits, target)
