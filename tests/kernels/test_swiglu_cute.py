import re

import pytest
import torch

import fkverify
from fkverify.kernels import _host
from fkverify.kernels.swiglu import swiglu


@pytest.mark.parametrize(("arch", "packed"), [("sm_90", False), ("sm_100", True), ("sm_103", True)])
def test_the_ptx(arch, packed):
    pytest.importorskip("cutlass")
    from fkverify.targets.ours_cute import swiglu as compiled

    for _, ptx, _ in compiled(arch):
        assert bool(re.search(r"fma\.rn\.f32x2", ptx)) == packed != bool(re.search(r"(fma|mul|add)\.rn\.f32 ", ptx))
        assert (
            ".f64" not in ptx
            and re.search(r"ld\.global\.(v4\.[bf]32|v2\.b64)", ptx)
            and re.search(r"st\.global\.v[24]", ptx)
        )


def test_fp64_in_the_ptx_is_a_finding(monkeypatch):
    pytest.importorskip("cutlass")
    ptx = ".version 8.0\n.target sm_90\n.entry wide()\n{\n.reg .f64 %fd<4>;\nmul.f64 %fd1, %fd2, %fd3;\n}\n"
    monkeypatch.setattr("fkverify.targets.ours_cute.swiglu", lambda arch: [("wide", ptx, None)])
    assert [finding.kind for finding in fkverify.audit("swiglu", "cute", arch="sm_90").findings] == ["fp64"]


def test_without_cute_dsl(device, monkeypatch):
    monkeypatch.setattr(_host, "cute_module", lambda folder: "No module named 'cutlass'")
    x = torch.ones(4, device=device)
    assert torch.equal(swiglu(x, x), swiglu(x, x, backend="triton"))
    with pytest.raises(ImportError, match=r'pip install "\.\[cute\]"'):
        swiglu(x, x, backend="cute")


@pytest.mark.parametrize(("version", "usable"), [("4.6.2", False), ("@UNSET@", False), ("4.10.0.dev1", True)])
@pytest.mark.parametrize("folder", ["swiglu", "cross_entropy", "router"])
def test_an_old_cute_dsl_counts_as_missing(monkeypatch, folder, version, usable):
    monkeypatch.setattr(pytest.importorskip("cutlass"), "__version__", version)
    found = _host.cute_module.__wrapped__(folder)
    assert (found == f"its version is {version}, and the kernels need 4.7 or later") != usable


def test_on_another_vendors_gpu_its_accuracy_is_not_run():
    run = fkverify.check("swiglu", "cute", arch="gfx942")
    assert run.exit_code == 2 and "its CuTe DSL kernel is for sm_80" in run.why_unverified()


def both_ways(gate, up, d_out, backend, **options):
    gate, up = gate.detach().requires_grad_(), up.detach().requires_grad_()
    out = swiglu(gate, up, 0.7, -1.3, backend=backend, **options)
    return out, *torch.autograd.grad(out, (gate, up), d_out)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(4096, 11008), (2, 256, 512), (6, 42, 431), (3, 1023), (1, 1, 7), (70001, 1032)], ids=str
)
def test_the_same_bits_as_triton(shape, dtype):
    pytest.importorskip("cutlass")
    tensors = [3 * torch.randn(shape, device="cuda", dtype=dtype) for _ in range(3)]
    wanted = both_ways(*tensors, "triton")
    halves = torch.cat(tensors[:2], -1).chunk(2, -1)
    for got in (both_ways(*tensors, "cute"), both_ways(*halves, tensors[2], "cute", inplace_backward=True)):
        assert all(map(torch.equal, got, wanted))


@pytest.mark.gpu
@pytest.mark.parametrize("shifted", [0, 1, 2], ids=["gate", "up", "d_out"])
def test_a_plan_for_aligned_tensors_serves_one_that_is_not(shifted):
    pytest.importorskip("cutlass")
    storage = torch.randn(3, 4104, device="cuda", dtype=torch.bfloat16)
    for shift in (0, 1):
        tensors = [row[shift * (at == shifted) :][:4096] for at, row in enumerate(storage)]
        assert all(map(torch.equal, both_ways(*tensors, "cute"), both_ways(*tensors, "triton")))


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_and_in_a_graph():
    pytest.importorskip("cutlass")
    tensors, graph = [torch.randn(5, 33, device="cuda") for _ in range(3)], torch.cuda.CUDAGraph()
    both_ways(*tensors, "cute")
    with torch.cuda.graph(graph):
        captured = both_ways(*tensors, "cute")
    tensors[0].normal_()
    graph.replay()
    assert all(map(torch.equal, captured, both_ways(*tensors, "triton")))
