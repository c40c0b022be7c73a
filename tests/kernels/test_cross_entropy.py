import math
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify.kernels.cross_entropy import CrossEntropyLoss, _formulas, _launch, cross_entropy, cross_entropy_and_grad
from fkverify.references import cross_entropy as reference

LN2, LN3 = math.log(2), math.log(3)


@pytest.fixture(params=["triton", pytest.param("cute", marks=pytest.mark.hopper)])
def backend(request):
    return request.param


@pytest.mark.parametrize(
    ("logits", "target", "options", "dtype", "right"),
    [
        ([[0, 0], [0, 0]], [0, 0], {"reduction": "none"}, torch.float32, [LN2, LN2]),
        ([[0, 0, 0]], [0], {"softcap": 1.0}, torch.float32, LN3),
        ([[17, 0]], [0], {}, torch.float32, math.log1p(math.exp(-17))),
        ([[12, 0]] * 256, [0] * 256, {}, torch.float16, math.log1p(math.exp(-12))),
        ([[-math.inf] * 32768 + [0, 0]], [32769], {}, torch.float32, LN2),
        ([[1e8] * 3], [0], {}, torch.float32, LN3),
        ([[1, 2]], [-100], {}, torch.float32, 0.0),
        ([[-math.inf, 2]], [0], {}, torch.float32, math.inf),
        ([[math.inf, 2]], [0], {}, torch.float32, math.nan),
        ([[math.inf, 2]], [1], {}, torch.float32, math.nan),
        ([[-math.inf, -math.inf]], [1], {}, torch.float32, math.nan),
    ],
)
def test_losses_that_others_got_wrong(device, logits, target, options, dtype, right, backend):
    options = {**options, "backend": backend}
    logits, target = torch.tensor(logits, dtype=dtype, device=device), torch.tensor(target, device=device)
    before = logits.clone()
    for loss in (cross_entropy(logits, target, **options), cross_entropy_and_grad(logits, target, **options)[0]):
        assert loss.dtype == torch.float32
        fkverify.assert_ulp(loss, torch.tensor(right, dtype=torch.float64), 4)
    assert torch.equal(logits, before)


def test_gradients_that_others_got_wrong(device, backend):
    def gradient(x, prepare, target, upstream=None, **options):
        x = torch.tensor(x, dtype=torch.float32, device=device, requires_grad=True)
        loss = cross_entropy(prepare(x), torch.tensor(target, device=device), **options, backend=backend)
        return torch.autograd.grad(loss, x, upstream and x.new_tensor(upstream))[0].flatten().tolist()

    assert gradient([[0, 0], [0, 0]], lambda x: x, [0, 0], [0, 1], reduction="none") == [0, 0, -0.5, 0.5]
    assert gradient([[1, 3], [2, 4]], torch.t, [0, 1]) == pytest.approx([-0.3655, 0.1345, 0.3655, -0.1345], abs=1e-4)
    assert gradient([[1, 0]], lambda x: x.softmax(1), [0]) == pytest.approx([-0.152, 0.152], abs=1e-3)
    assert gradient([[1, 0]], lambda x: x, [-100]) == [0, 0]


def test_the_fp32_gradient_at_a_real_vocabulary_is_within_8_ulp(device, backend):
    logits = (3 * torch.randn(4, 128256, device=device)).requires_grad_()
    target = torch.randint(128256, (4,), device=device)
    cross_entropy(logits, target, backend=backend).backward()
    for name, where, exact in reference.evaluate(logits.detach(), target, d_loss=logits.new_ones(())):
        if name == "d_logits":
            fkverify.assert_ulp(logits.grad[where], exact.value, 8)


@triton.jit
def terms_kernel(z, terms, FINE: tl.constexpr):
    at = tl.arange(0, 4096)
    tl.store(terms + at, _formulas.term(tl.load(z + at), 16.0, FINE))


def test_a_small_term_of_an_fp32_sum_keeps_the_low_part_of_log2e(device):
    """Between 5 and 8 the low part of log2(e) is worth 1.5 u on average. Half of that tells the two apart."""

    def bias(fine):
        z = torch.linspace(5, 8, 4096, device=device)
        terms_kernel[(1,)](z, terms := torch.empty_like(z), fine, enable_fp_fusion=False)
        return abs(float((terms * 2**16 / z.double().exp() - 1).mean())) * 2**24

    assert bias(True) < 0.75 < bias(False)


def test_any_leading_dimensions(device):
    logits, target = (
        torch.randn(2, 3, 4, 9, device=device, requires_grad=True),
        torch.randint(9, (2, 3, 4), device=device),
    )
    module = CrossEntropyLoss(torch.rand(9), reduction="none", label_smoothing=0.1).to(device)
    loss, flat = module(logits, target.int()), module(logits.view(-1, 9), target.view(-1))
    assert torch.equal(loss, flat.view(2, 3, 4))
    assert torch.equal(*(torch.autograd.grad(each.square().sum(), logits)[0] for each in (loss, flat)))
    assert module(logits[0, 0, 0], target[0, 0, 0]) == loss[0, 0, 0]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:2500], torch.t])
def test_the_fused_gradient_in_place(device, view, backend):
    source = torch.randn(5, 3001, device=device, requires_grad=True).bfloat16().exp()
    logits = view(source)
    target = torch.arange(len(logits), device=device) % 5
    loss, gradient = cross_entropy_and_grad(logits, target, softcap=5.0, backend=backend)
    again, written = cross_entropy_and_grad(logits, target, softcap=5.0, inplace=True, backend=backend)
    assert written.data_ptr() == logits.data_ptr() and torch.equal(written, gradient) and again == loss
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        source.sum().backward()


def test_overlapping_rows_are_not_written_in_place(device):
    logits = torch.ones(4, device=device).expand(2, 4)
    with pytest.raises(ValueError, match="do not overlap"):
        cross_entropy_and_grad(logits, torch.zeros(2, dtype=torch.long, device=device), inplace=True)
    assert logits.eq(1).all()


@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_a_target_out_of_range_names_its_row(emulated, bad):
    logits = torch.ones(2, 4)
    with pytest.raises(IndexError, match=rf"target\[1\] is {bad}"):
        cross_entropy_and_grad(logits, torch.tensor([0, bad]), inplace=True)
    assert logits.eq(1).all()


def test_a_plan_is_kept_for_each_emulated_gpu():
    def plan(problem):
        return [problem.row_tiling()[1]]

    def planned(arch):
        logits, options = torch.ones(2, 4096, dtype=torch.bfloat16), _launch.CallOptions(-100, "none", 0, None, 0)
        with fkverify.emulate(arch=arch):
            return _launch.LossProblem(logits, None, None, options).planned(plan)

    first, other, again = map(planned, ("sm_90", "gfx942", "sm_90"))
    assert (first, other) == ([8], [16]) and again is first


def test_the_kernels_never_read_a_target_out_of_range(emulated):
    problem = _launch.LossProblem(
        torch.ones(2, 4), torch.tensor([0, 2**40]), torch.ones(4), _launch.CallOptions(-100, "none", 0, None, 0)
    )
    with pytest.raises(RuntimeError, match="target is out of range"):  # and not OutOfBounds
        _launch.forward(problem, torch.empty(2), torch.empty(_launch.state_size(2)))


@pytest.mark.gpu
def test_a_target_out_of_range_stops_the_gpu(backend):
    code = (
        "import torch; from fkverify.kernels.cross_entropy import cross_entropy as f;"
        f"f(torch.ones(1, 4, device='cuda'), torch.tensor([4], device='cuda'), backend={backend!r}).item()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode and "target is out of range" in done.stderr + done.stdout
    assert "device-side assert" in done.stderr


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x, t: {"target": t[:1]}, ValueError, r"need a target of shape \[2\]"),
        (lambda x, t: {"target": t.float()}, TypeError, "target has dtype"),
        (lambda x, t: {"target": t.to("meta")}, ValueError, "is on meta"),
        (lambda x, t: {"logits": x[:, :0]}, ValueError, "classes"),
        (lambda x, t: {"weight": x[0, :2]}, ValueError, "weight must have shape"),
        (lambda x, t: {"weight": x[0].clone().requires_grad_()}, ValueError, "requires a gradient"),
        (lambda x, t: {"reduction": "avg"}, ValueError, "reduction"),
        (lambda x, t: {"ignore_index": 0.5}, TypeError, "ignore_index"),
        (lambda x, t: {"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        (lambda x, t: {"softcap": 0}, ValueError, "softcap"),
        (lambda x, t: {"lse_square_scale": math.nan}, ValueError, "lse_square_scale"),
        (lambda x, t: {"backend": "cuda"}, ValueError, "backend must be one of"),
        (lambda x, t: {"expected_grad": "1"}, TypeError, "expected_grad must be a Python number"),
        (lambda x, t: {"expected_grad": 1e39}, ValueError, "expected_grad must be finite"),
        (lambda x, t: {"expected_grad": x[0]}, ValueError, "expected_grad must be a scalar"),
        (lambda x, t: {"expected_grad": t[0]}, TypeError, "expected_grad has dtype"),
        (lambda x, t: {"expected_grad": x[0, 0].to("meta")}, ValueError, "expected_grad is on meta"),
    ],
)
def test_bad_arguments(device, change, error, words):
    logits, target = torch.ones(2, 3, device=device), torch.zeros(2, dtype=torch.long, device=device)
    with pytest.raises(error, match=words):
        cross_entropy(**{"logits": logits, "target": target, **change(logits, target)})


def test_warps_follow_dtype_and_architecture():
    assert [_launch.row_warps(*key) for key in (("sm_100", 2), ("sm_90", 4), ("gfx942", 2))] == [8, 16, 16]


def a_problem(device, dtype=torch.bfloat16):
    logits = (3 * torch.randn(2, 3, 4099, device=device)).to(dtype).requires_grad_()
    return logits, torch.tensor([[0, 4098, -100], [77, 2048, 5]], device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("upstream", "options"),
    [
        (0.3, {}),
        (1.7, {}),
        (-0.3, {"reduction": "sum", "softcap": 5.0, "label_smoothing": 0.1, "lse_square_scale": 0.1}),
        ([[0.3, 2.0, 1.0], [0.0, 0.3, 0.3]], {"reduction": "none"}),
    ],
)
def test_a_guess_at_the_upstream_changes_no_bit(device, backend, dtype, upstream, options):
    """The fused kernel, which the accuracy suite holds to its budget, is told the true upstream."""
    (logits, target), upstream = a_problem(device, dtype), torch.tensor(upstream, device=device)
    wanted = cross_entropy_and_grad(logits, target, **options, grad_output=upstream, backend=backend)
    loss = CrossEntropyLoss(**options, expected_grad=0.3, backend=backend)(logits, target)
    first, second = (torch.autograd.grad(loss, logits, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(loss, wanted[0]) and torch.equal(first, wanted[1]) and torch.equal(second, wanted[1])
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("upstream", [2.0, 3.0])
def test_only_a_wrong_guess_reads_the_logits_again(device, backend, upstream):
    (logits, target), scale = a_problem(device), torch.tensor(2.0, device=device)
    wanted = cross_entropy_and_grad(logits, target, grad_output=scale, backend=backend)[1]
    loss = cross_entropy(logits, target, expected_grad=scale, backend=backend)
    logits.data.fill_(math.nan)
    (gradient,) = torch.autograd.grad(loss, logits, scale.fill_(upstream))  # as a loss scale is updated, in place
    assert torch.equal(gradient, wanted) == (upstream == 2.0)


def test_a_guess_is_ignored_where_it_cannot_help(device):
    logits, target = a_problem(device)
    compiled = torch.compile(CrossEntropyLoss(expected_grad=1.0), fullgraph=True, backend="aot_eager")
    wanted, got = cross_entropy(logits, target), compiled(logits, target)
    assert wanted == got == cross_entropy(logits.detach(), target, expected_grad=1.0)
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in (wanted, got)))


def test_the_custom_op_has_a_default_backend(device):
    logits, target = a_problem(device)
    module = CrossEntropyLoss()
    loss, _ = torch.ops.fkverify.cross_entropy(logits, target, None, -100, "mean", 0.0, None, 0.0)
    assert loss == module(logits, target)
    assert torch.equal(*(torch.autograd.grad(each, logits)[0] for each in (loss, module(logits, target))))
