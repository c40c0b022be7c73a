"""`fkverify run` on programs that were written for a GPU."""

import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch

KERNEL = """\
import sys, torch, triton, triton.language as tl

@triton.jit
def double(x, out, n):
    at = tl.arange(0, 8)
    values = tl.load(x + at, mask=at < n)
    tl.device_assert(values >= 0, "negative")
    tl.store(out + at, values * 2, mask=at < n)

x = torch.ones(4, device="cuda")
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """One path for all, so that the kernel is compiled once."""
    return tmp_path_factory.mktemp("programs") / "program.py"


@pytest.fixture
def run(command, script):
    def run(body, *arguments, flags=()):
        script.write_text(KERNEL + textwrap.dedent(body))
        return command("run", *flags, script, *arguments)

    return run


def test_a_sound_program_gets_its_arguments_and_ends_with_its_kernels(run, script):
    before = sys.argv, list(sys.path), torch.Tensor.cuda
    body = "for _ in range(2): double[(1,)](x, x, 4)\nprint(__name__, sys.argv[1:], x.tolist(), x.device)"
    code, out, err = run(body, "--help", "-m", "--arch")
    assert (code, out) == (0, "__main__ ['--help', '-m', '--arch'] [4.0, 4.0, 4.0, 4.0] cuda:0\n")
    assert f"emulated sm_90: 1 kernel, 2 launches\n      2  double  {script}:3\nNo fault found." in err
    assert (sys.argv, sys.path, torch.Tensor.cuda) == before


FAULTS = {
    "stray": ("double[(1,)](x, x, 5)", "stray access: load at offset 4 of `x`", 6),
    "assertion": ("double[(1,)](-x, x, 4, debug=True)", "device assertion: device-side assertion failed: negative", 7),
    "unwritten": (
        "half = torch.empty_like(x); half[:3] = 1; double[(1,)](half, x, 4)",
        "uninitialised read: load of what was never written to `x`",
        6,
    ),
    "unwritten on the host": ("double[(1,)](torch.empty(4).cuda(), x, 4)", "uninitialised read", 6),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_exit_1_with_its_line_even_if_the_program_swallows_it(run, script, fault):
    launch, message, line = FAULTS[fault]
    code, _, err = run(f"for _ in range(2):\n    try:\n        {launch}\n    except Exception:\n        pass")
    assert code == 1 and f"FAIL  {message}" in err and f"{script}:{line})\n      2 times" in err


def test_a_program_that_ends_its_process_still_has_its_faults_reported(run):
    code, _, err = run("import os; double[(1,)](torch.empty_like(x), x, 4); os._exit(0)")
    assert code == 1 and "FAIL  uninitialised read" in err


@pytest.mark.parametrize(("kernel", "code"), [("double", 0), ("another", 1)])
def test_a_named_kernel_may_read_what_was_never_written(run, kernel, code):
    ended, _, err = run("double[(1,)](torch.empty_like(x), x, 4)", flags=["--may-read-unwritten", kernel])
    assert ended == code and ("not watched for uninitialised reads: double" in err) == (code == 0)


def test_on_request_a_kernel_is_explained_and_the_program_sees_no_difference(run):
    body = "half = x.bfloat16(); double[(1,)](x / 3, half, 4); print(half[0].item())"
    code, out, err = run(body, flags=["--explain"])
    assert (code, out) == run(body)[:2] == (0, "0.66796875\n") and "1 kernel, 1 launch\n" in err
    assert re.search(r"100%.*program.py:8.*tl.store", err)


def test_memory_that_torch_or_a_kernel_wrote_or_that_is_masked_off_may_be_read(run):
    body = """
        by_torch, by_kernel = x.new_empty(4), torch.empty(4, device="cuda")
        by_torch[:3] = float("nan")
        double[(1,)](by_torch, by_kernel, 3)
        double[(1,)](by_kernel, x, 3)
    """
    assert run(body)[0] == 0


def test_torchs_16_bit_products_round_once_and_have_gradients(run):
    body = """
        row = torch.tensor([[1, 2**-8, 2**-8, 2**-9]], device="cuda", dtype=torch.bfloat16, requires_grad=True)
        (total := row @ torch.ones(4, 1, device="cuda", dtype=torch.bfloat16)).backward()
        print(total.dtype, total.item() - 1, row.grad.tolist())
    """
    assert run(body)[1] == f"torch.bfloat16 {2**-7} [[1.0, 1.0, 1.0, 1.0]]\n"


def test_torchs_layer_norm_sums_its_gradients_in_fp32(run):
    body = """
        norm = torch.nn.LayerNorm(2, device="cuda", dtype=torch.bfloat16)
        norm(torch.tensor([[1, 3]] * 1000, device="cuda", dtype=torch.bfloat16)).sum().backward()
        print(norm.bias.grad.tolist(), norm.weight.grad.tolist())
    """
    assert run(body)[1] == "[1000.0, 1000.0] [-1000.0, 1000.0]\n"  # in bf16 a count stops at 256


def test_tritons_binding_of_cublas_multiplies_by_the_transpose(run):
    body = """
        from triton._C.libtriton import nvidia
        blas, a, out = nvidia.cublas.CublasLt(x), torch.tensor([[1.0, 2.0]]).cuda(), torch.empty(1, 1).cuda()
        blas.matmul(a, a, out)
        blas.gemm(a, a, out, out, 2.0, 3.0)
        print(out.item())
    """
    assert run(body)[1] == "25.0\n"


def test_that_binding_takes_block_scales_in_cublass_tiles(run):
    """Row 33's second scale is the 22nd of its tile: 16 for the row within 32, 4 for the 32, and 1."""
    body = """
        from triton._C.libtriton import nvidia
        blas, out = nvidia.cublas.CublasLt(x), torch.empty(128, 128).cuda()
        scales = torch.ones(512).cuda()
        scales[21] = 2
        fp4 = torch.full((128, 32), 0xA1, dtype=torch.uint8).cuda()  # 0.5 and -1
        blas.block_scaled_matmul_nvfp4(fp4, fp4, out, *[scales.to(torch.float8_e4m3fn)] * 2)
        print(out[[0, 33], 0].tolist())
        fp8 = torch.ones(128, 128).cuda().to(torch.float8_e4m3fn)
        blas.block_scaled_matmul_mxfp8(fp8, fp8, out, *[(scales + 126).byte()] * 2)
        print(out[[0, 33], 0].tolist())
    """
    assert run(body)[1] == "[40.0, 50.0]\n[128.0, 160.0]\n"


def test_host_and_gpu_hold_their_own_copies_and_a_kernel_refuses_the_hosts(run):
    body = """
        for host in (torch.ones(4), torch.ones(4) * 1):
            there = host.cuda()
            before = there.cpu()
            double[(1,)](there, there, 4)
            print(host[0].item(), before[0].item(), there[0].item(), before.device, there.to("cuda") is there)
        double[(1,)](x, torch.zeros(4), 4)
    """
    code, out, err = run(body)
    assert out == "1.0 1.0 2.0 cpu True\n" * 2
    assert code == 1 and "`out` cannot be accessed from Triton" in err and "runpy" not in err


def test_type_as_moves_a_tensor_to_the_gpu(run):
    assert run("moved = torch.ones(4).type_as(x); double[(1,)](moved, x, 4); print(moved.device)")[:2] == (
        0,
        "cuda:0\n",
    )


def test_a_compiled_product_runs(run):
    body = """
        @torch.compile(fullgraph=True)
        def compiled(a):
            with torch.cuda.device(a.device.index):
                return (a @ a).relu() + 1

        double[(1,)](x, x, 4)
        print(compiled(x.view(2, 2)).sum().item())
    """
    assert run(body)[:2] == (0, "36.0\n")


GLUON = """
from triton.experimental import gluon
@gluon.jit
def nothing(x): pass
nothing[(1,)](x)
"""


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ("", 2, "no kernel ran"),
        ("double[(1,)](x, x, 4); assert x[0] == 3", 1, "the program raised AssertionError"),
        ("double[(1,)](x, x, 4); sys.exit(0)", 0, "No fault found."),
        ("double[(1,)](x, x, 4); sys.exit(5)", 2, "the program exited with 5"),
        ("import no_such_module", 2, "No module named 'no_such_module'"),
        ("double[(1,)](x, x, 4)\ntry: torch.cuda.CUDAGraph()\nexcept Exception: pass", 2, "program.py:12)"),
        ("import triton.profiler as proton; proton.start()", 2, "emulation lacks the Proton profiler"),
        (GLUON, 0, "No fault found."),
        ("x.to('cuda:1')", 2, "there is no cuda:1"),
        ("double[(1, 70000)](x, x, 4)", 1, "(kernel double, "),
        ("triton.testing.do_bench(lambda: double[(1,)](x, x, 4))", 0, "1 benchmark not run"),
    ],
)
def test_how_a_program_ends(run, body, code, message):
    ended, _, err = run(body)
    assert ended == code and message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "there is no file absent.py"),
        (["-m", "absent"], "there is no module named 'absent'"),
        (["--arch", "sm_9", "absent.py"], "unknown architecture 'sm_9'"),
    ],
)
def test_bad_usage_is_named(command, arguments, message):
    code, _, err = command("run", *arguments)
    assert code == 2 and message in err


def test_a_librarys_own_gpu_tests_run_and_a_fault_names_its_test(tmp_path):
    tests = """
        import pytest
        pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

        def test_sound():
            double[(1,)](x, x, 4)
            assert x.sum() == 8

        @pytest.mark.xfail
        def test_stray():
            double[(1,)](x, x, 5)
    """
    (tmp_path / "test_library.py").write_text(KERNEL + textwrap.dedent(tests))
    command = [sys.executable, "-m", "fkverify", "run", "-m", "pytest", "-q", "-W", "error::pytest.PytestWarning"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # fkverify need not be installed
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 passed, 1 xfailed" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 1 and "first in test_library.py::test_stray" in done.stderr


def test_a_result_lies_where_its_operands_do_and_the_two_sides_do_not_mix(run):
    body = """
        host = torch.ones(4) * 2 + 1
        results = host, x * torch.tensor(2.0), x[torch.arange(2)], torch.nn.Linear(4, 1)(host)
        print(*(result.device for result in results))
        x + host
    """
    code, out, err = run(body)
    assert (code, out) == (1, "cpu cuda:0 cuda:0 cpu\n") and "Expected all tensors to be on the same device" in err


def test_a_new_module_is_on_the_host_until_it_is_moved(run):
    body = """
        layer = torch.nn.Linear(4, 4)
        print(layer.weight.device, layer.to(x.device).weight.device, torch.nn.Linear(4, 4, device="cuda").bias.device)
        double[(1,)](x, layer.bias, 4)
        double[(1,)](x, torch.nn.Linear(4, 4).bias, 4)
    """
    code, out, err = run(body)
    assert (code, out) == (1, "cpu cuda:0 cuda:0\n") and "1 launch" in err and "`out` cannot be accessed" in err


TUNED = """
    @triton.autotune([triton.Config({"B": 4}), triton.Config({"B": 8}), triton.Config({"B": 8}, num_warps=2)], [])
    @triton.jit
    def tuned(x, out, n, FAULT: tl.constexpr, B: tl.constexpr):
        at = tl.program_id(0) * B + tl.arange(0, B)
        values = tl.load(x + at, mask=(at < n) | (FAULT == "stray"), other=0)
        if FAULT == "partial sums":
            tl.store(out + tl.program_id(0), tl.sum(values))
        else:
            tl.store(out + at, values.to(tl.float32) * (1.0001 if FAULT == "logic" and B == 8 else 1.0), mask=at < n)

    x = torch.arange(12, device="cuda").bfloat16()
    tuned[lambda meta: (triton.cdiv(12, meta["B"]),)](x, out := torch.zeros_like(x), 12, sys.argv[1])
    print(out.sum().item())
"""


@pytest.mark.parametrize(
    ("fault", "flags", "code", "message"),
    [
        ("none", [], 0, "2 autotune configurations were tried, and the results of 2 compared"),
        ("partial sums", [], 0, "No fault found."),
        ("stray", [], 1, "in the configuration B=8"),
        ("stray", ["--configuration", "0"], 0, "of 3 autotune configurations it ran B=4"),
        ("logic", [], 1, "`out` is 1.0e-04 away"),
        ("logic", [], 1, "the gap would close if 1.0001 were 1;"),
    ],
)
def test_every_autotune_configuration_is_tried_and_the_program_gets_the_firsts_result(run, fault, flags, code, message):
    ended, out, err = run(TUNED, fault, flags=flags)
    assert (ended, out) == (code, "66.0\n") and message in err


@pytest.mark.parametrize(
    ("error", "label"), [("Race", "race"), ("Deadlock", "deadlock"), ("UnwrittenRead", "uninitialised read")]
)
def test_a_fault_of_any_machine_is_exit_1(run, error, label):
    body = f"""
        from fkverify import errors
        from fkverify.emulation.core import launches
        try:
            with launches.emulating("kernel"):
                raise errors.{error}("it went wrong (kernel kernel, kernel.cu:3)")
        except Exception:
            pass
    """
    code, _, err = run(body)
    assert code == 1 and f"FAIL  {label}: it went wrong" in err


def test_the_processes_that_a_program_starts_are_emulated_too(run):
    body = """
        import multiprocessing, subprocess
        if sys.argv[1:]:
            double[(1,)](x, x, 5)
        subprocess.run([sys.executable, __file__, "child"], capture_output=True)
        fork = multiprocessing.get_context("fork").Process(target=lambda: double[(1,)](torch.empty_like(x), x, 4))
        fork.start()
        fork.join()
    """
    code, _, err = run(body)
    assert code == 1 and "FAIL  stray access" in err and "FAIL  uninitialised read" in err and "2 launches" in err
