import ast
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch.fx.experimental.symbolic_shapes import has_static_value

import fkverify
from fkverify.analysis.auditing import examine
from fkverify.hooks import architecture
from fkverify.hooks.launches import FRONT_END, Launch, intercept
from fkverify.properties.test_compile import assert_proved
from fkverify.running.storing import context


@triton.jit
def _scale(x, out, factor, MODE: tl.constexpr):
    i = tl.arange(0, 1024)
    values = tl.load(x + i)
    if MODE == "cast":
        values *= tl.cast(factor, tl.float32)
    elif MODE == "uncast":
        values = tl.exp2(values) * factor
    elif MODE == "breaks":
        for _ in range(tl.program_id(0)):
            values *= factor
    else:
        values = (values.to(tl.float64) * 3.3).to(tl.float32)
    tl.store(out + i, values)


def scale(x, mode="cast"):
    out = torch.empty_like(x)
    _scale[(1,)](x, out, 1.5, mode)
    return out


@pytest.fixture
def x():
    return torch.ones(1024, device="cuda" if torch.cuda.is_available() else "cpu")


def audited(function, x, arch="sm_90", **options):
    runs = []
    context.observers.append(runs.append)
    try:
        fkverify.assert_no_fp64(function, x, arch=arch, **options)
    finally:
        context.observers.pop()
    return runs[0]


def test_one_conversion_is_no_finding_and_inductor_is_really_run(x):
    run = audited(lambda x: scale(x).sin(), x)
    assert {(each.view, each.kernel.startswith("triton_")) for each in run.audits} == {
        ("launch", False),
        ("inductor", False),
        ("inductor", True),
    }
    assert not run.not_covered


@pytest.mark.parametrize("arch", ["sm_103", "gfx942"])
def test_a_widening_kernel_is_named_with_its_argument_and_line(x, arch):
    words = r"(?s)_scale: `factor` typed fp64 widens it.*test_audit.py:\d+: values.*tl\.cast\(factor.*0 -> \d+"
    with pytest.raises(AssertionError, match=words):
        fkverify.assert_no_fp64(scale, x, "uncast", arch=arch)


def test_a_kernel_that_stops_compiling(x):
    with pytest.raises(AssertionError, match=r"`factor` typed fp64 stops it compiling.*test_audit.py:\d+: for _"):
        audited(scale, x, mode="breaks")


def test_the_authors_own_fp64_is_a_note(x):
    run = audited(lambda x: scale(x, "own").double().sin(), x)
    notes = [note for each in run.audits for note in each.notes]
    assert any("fp64 of its own" in note for note in notes) and any("so has the function" in note for note in notes)


def test_fp64_that_only_the_compiled_function_has(x):
    with pytest.raises(AssertionError, match="computes in fp64, and eager mode does not"):
        audited(lambda x: (x.double() if torch.compiler.is_compiling() else x).sin().float(), x)


class _WidensBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scale(x)

    @staticmethod
    def backward(ctx, gradient):
        return scale(gradient, "uncast")


def test_the_backward_pass_is_audited(x):
    audited(_WidensBackward.apply, x)
    with pytest.raises(AssertionError, match="widens it"):
        audited(_WidensBackward.apply, x.requires_grad_())
    assert x.grad is None


@torch.library.custom_op("fkverify_tests::hides", mutates_args=())
def _hides(x: torch.Tensor, launches: bool) -> torch.Tensor:
    return scale(x, "uncast") if launches else x.clone()


_hides.register_fake(lambda x, launches: torch.empty_like(x))


@pytest.mark.parametrize(
    "function", [lambda x: _hides(x, True), lambda x: torch.compiler.disable(scale)(x.sin(), "uncast")]
)
def test_it_looks_inside_custom_ops_and_graph_breaks(x, function):
    with pytest.raises(AssertionError, match="widens it"):
        audited(function, x)


@pytest.mark.parametrize(
    ("function", "words"), [(lambda x: x, "no kernel"), (lambda x: _hides(x, False).sin(), "cannot see inside")]
)
def test_an_audit_that_saw_nothing_never_passes(x, function, words):
    with pytest.raises(AssertionError, match=f"NOT VERIFIED.*{words}"):
        audited(function, x)


KERNELS = """\
import torch, triton, triton.language as tl

BLACKWELL = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 10

@triton.jit
def kernel(gate, out, factor, WIDE: tl.constexpr):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(gate + i)
    x = tl.dot(x, x{precision})
    tl.store(out + i, tl.exp2(x) * (factor if WIDE else 1.0))

def swiglu(gate, up):
    out = torch.empty_like(gate)
    kernel[(1,)](gate, out, 0.5, BLACKWELL)
    return out
"""


def test_the_target_sees_the_architecture_asked_for_even_on_import(tmp_path, command):
    (tmp_path / "mine.py").write_text(KERNELS.format(precision=', input_precision="tf32"'))
    arguments = "--arch", "sm_90", "--arch", "SM103a", "--arch", "sm_120", "--json", tmp_path / "run.json"
    code, out, _ = command("audit", "swiglu", f"{tmp_path}/mine.py:swiglu", *arguments)
    run = fkverify.Run.load(tmp_path / "run.json")
    (finding,) = run.findings
    assert (code, finding.kind) == (1, "fp64") and {note.split(",")[0] for note in finding.notes[1:]} == {"sm_103"}
    lossy = {(use.where.rpartition("/")[2], use.kind) for use in run.audits[0].lossy}
    assert (
        lossy >= {("mine.py:9", "TF32"), ("mine.py:10", "approximation, flush to zero")} and "ex2.approx.ftz.f32" in out
    )
    assert run.audits[0].registers > 0 and run.audits[0].spill_bytes == 0


def test_a_copy_in_another_folder_is_not_taken_for_the_first(tmp_path):
    """Triton's cache key has no path, and its cached IR has."""
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        (folder / "mine.py").write_text(KERNELS.format(precision=', input_precision="tf32"'))
        run = fkverify.audit("swiglu", f"{folder}/mine.py:swiglu", arch="sm_80", profile="quick")
        run.assert_ok()
        assert {use.where for use in run.audits[0].lossy} == {f"{folder}/mine.py:9", f"{folder}/mine.py:10"}


def test_tf32_that_nobody_asked_for(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS.format(precision=""))
    (finding,) = fkverify.audit("swiglu", f"{tmp_path}/mine.py:swiglu", arch="sm_80", profile="quick").findings
    assert finding.kind == "tf32" and "mine.py:9: x = tl.dot(x, x)" in finding.message


def test_a_quick_audit_assembles_a_later_variant_only_if_its_ir_shows_a_fault():
    def gated(gate, up):
        return scale(gate.new_empty(1024), "uncast" if gate.dtype == torch.float32 else "cast")

    run = fkverify.audit("swiglu", gated, arch="sm_80", profile="quick")
    assert [finding.kind for finding in run.findings] == ["fp64"]
    assert [each.variants for each in run.audits if each.view == "launch"] == [2]  # of three dtypes


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_120"])
def test_cute_is_audited_with_or_without_an_architectures_own_instructions(arch):
    pytest.importorskip("cutlass")
    assert [each.arch for each in fkverify.audit("swiglu", "cute", arch=arch, profile="quick").audits] == [arch] * 2


def test_the_fake_gpu_ends_with_the_block():
    available = torch.cuda.is_available()
    with architecture.faking(architecture.load("gfx942")):
        assert torch.version.hip and torch.cuda.get_device_properties(0).gcnArchName == "gfx942"
    assert torch.cuda.is_available() == available and torch.version.hip is None


def test_an_unknown_architecture(command):
    code, _, error = command("audit", "swiglu", "--arch", "sm_75")
    assert code == 2 and "unknown architecture 'sm_75'" in error


def test_a_compiled_target_can_be_checked_and_audited(x):
    def widening(gate, up):
        return torch.empty_like(gate).copy_(torch.nn.functional.silu(gate.double()) * up).detach()

    compiled = torch.compile(widening, backend="eager", dynamic=True)
    fkverify.check("swiglu", compiled, profile="quick", dtypes="fp32", shard=(0, 20)).assert_ok()
    with pytest.raises(AssertionError, match="widens it"):
        audited(torch.compile(scale, fullgraph=True), x, mode="uncast")


def test_a_native_package_that_asks_for_the_gpu_is_imported_once():
    pytest.importorskip("cutlass")
    code = (
        "from fkverify.analysis.auditing.observe import as_if_on; from fkverify.hooks.architecture import load\n"
        "for _ in range(2):\n"
        "    with as_if_on(load('sm_90')): import cutlass"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3]).returncode == 0


def test_our_kernels_see_the_architecture_asked_for_and_then_forget_it():
    from fkverify.analysis.auditing.observe import as_if_on
    from fkverify.hooks.architecture import load
    from fkverify.kernels._host import gpu_architecture

    for name in ("sm_80", "gfx942", "sm_103"):
        with as_if_on(load(name)):
            assert gpu_architecture(0) == name
    assert gpu_architecture.cache_info().currsize == 0


@pytest.mark.gpu
def test_on_a_gpu_it_sees_inductors_own_kernels():
    from fkverify.analysis.auditing import observe
    from fkverify.hooks import architecture, inductor

    with observe.as_if_on(architecture.load("sm_90")), inductor.collecting(on_gpu=True) as found:
        torch.compile(lambda x: x.sin() * 2)(torch.ones(8, device="cuda"))
    assert found


class _Overwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return scale(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        _scale[(1,)](gradient, x, 1.5, "own")
        return x


def where_inductor_has_fp64(run):
    """The mode "own" marks a launch in every torch. From 2.16 on, Inductor would not widen "uncast"."""
    return {each.arch for each in run.audits if each.view == "inductor" and each.f64 > 1}


def test_inductor_sees_a_backward_pass_that_overwrites_its_input(x):
    assert where_inductor_has_fp64(audited(lambda x: _Overwrites.apply(x), x.requires_grad_())) == {"sm_90"}


def compiles_only_if(monkeypatch, allowed):
    real = torch.compile

    def compile(function, dynamic):
        if dynamic not in allowed:
            raise RuntimeError("the compiler broke")
        return real(function, dynamic=dynamic)

    monkeypatch.setattr(torch, "compile", compile)


def test_a_function_that_compiles_in_no_mode_is_not_verified(x, monkeypatch):
    compiles_only_if(monkeypatch, ())
    with pytest.raises(AssertionError, match=r"NOT VERIFIED.*torch.compile.*the compiler broke"):
        audited(scale, x)


def test_if_dynamic_shapes_fail_the_rows_alone_are_dynamic(x, monkeypatch):
    def widens_for_symbolic_rows(x):
        return x.sin() if has_static_value(x.shape[0]) else x.double().sin().float()

    compiles_only_if(monkeypatch, (False, None))
    assert "only the first size" in audited(scale, x).not_covered[0].reason
    with pytest.raises(AssertionError, match="computes in fp64, and eager mode does not"):
        audited(widens_for_symbolic_rows, x)


def test_a_missing_mode_is_enough_to_fail_a_kernel_of_ours(x, monkeypatch):
    compiles_only_if(monkeypatch, (False,))
    run = audited(scale, x)
    with pytest.raises(AssertionError):
        assert_proved(run)


def test_inductors_kernels_for_one_architecture_do_not_stand_for_another(x):
    def by_architecture(x):
        return scale(x, "own" if torch.cuda.get_device_capability()[0] == 10 else "cast")

    for order in (["sm_103", "sm_90"], ["sm_90", "sm_103"]):
        assert where_inductor_has_fp64(audited(by_architecture, x, arch=order)) == {"sm_103"}


def test_inductors_view_has_the_floats_as_this_torch_types_them(x):
    if torch.__version__.startswith("2.15."):
        pytest.skip("how torch 2.15 types them is not known")
    with pytest.raises(AssertionError, match="launched with fp64 floats") as failure:
        audited(scale, x, mode="uncast")
    assert ("under this torch.compile" in str(failure.value)) == (torch.__version__ < (2, 15))


def test_the_audits_threads_never_parse_python_at_once(x, monkeypatch):
    """On Python 3.11 that now and then raises SystemError."""
    real, locked = ast.parse, []

    def parse(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            locked.append(FRONT_END._is_owned())
        return real(*args, **kwargs)

    monkeypatch.setattr(ast, "parse", parse)
    audited(lambda x: scale(x).sin(), x)
    assert locked and all(locked)


@triton.jit
def _products(x, out, MODE: tl.constexpr, ALLOW: tl.constexpr = None, SIZE: tl.constexpr = 16):
    i = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    a = tl.load(x + i)
    if MODE == "allow":
        a = tl.dot(a, a, allow_tf32=ALLOW)
    elif MODE == "positional":
        a = tl.dot(a, a, None, "tf32")
    elif MODE == "sum":
        dots = tl.sum(a[:, :, None] * a[None, :, :], 1)
        a = dots
    elif MODE == "cos":
        a = tl.cos(a)
    else:
        a = tl.dot(a, a, out_dtype=MODE)
    tl.store(out + i, a)


def examined(*constants, dtype=torch.float32, arch="sm_80"):
    target, tensors = architecture.load(arch).target, (torch.ones(1).to(dtype), torch.ones(1))
    with intercept(lambda launch: None, target):
        return examine.launched(Launch(_products, (1,), (*tensors, *constants), {}).specialise(target), [])


@pytest.mark.parametrize(
    ("constants", "unasked"), [(("allow", True), False), (("positional",), False), ((tl.float32,), True)]
)
def test_tf32_may_be_asked_for_in_either_way(constants, unasked):
    result = examined(*constants)
    assert "TF32" in {use.kind for use in result.plain.lossy}
    assert [fault.kind for fault in result.faults] == ["tf32"] * unasked


def test_a_variable_named_dots_asks_for_no_tf32():
    result = examined("sum")
    if not result.plain.lossy:
        pytest.skip("this Triton does not turn the sum into a matrix product")
    assert [fault.kind for fault in result.faults] == ["tf32"]


def test_the_math_librarys_fp64_is_not_the_kernels_own():
    result = examined("cos")
    assert result.plain.f64_arithmetic and [note for note in result.notes if "math library" in note]
    assert not [note for note in result.notes if "of its own" in note]


@pytest.mark.parametrize(
    ("arch", "dtype", "accumulator", "kinds"),
    [
        ("sm_100", torch.float16, tl.float16, {"16-bit accumulator"}),
        ("sm_100", torch.float16, tl.float32, set()),
        ("sm_90", torch.float8_e4m3fn, tl.float32, {"short fp8 accumulator"}),
    ],
)
def test_a_short_accumulator_is_lossy(arch, dtype, accumulator, kinds):
    lossy = examined(accumulator, None, 64, dtype=dtype, arch=arch).plain.lossy
    assert {use.kind for use in lossy} == kinds
    assert all(use.instruction.startswith(("tcgen05.mma", "wgmma")) and "test_audit.py" in use.where for use in lossy)
