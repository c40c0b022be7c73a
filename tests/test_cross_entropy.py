import math
import subprocess
import sys

import pytest
import torch

import fkverify
from fkverify.kernels.cross_entropy import CrossEntropyLoss, _launch, cross_entropy, cross_entropy_and_grad
from fkverify.references import cross_entropy as reference

LN2, LN3 = math.log(2), math.log(3)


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
def test_losses_that_others_got_wrong(device, logits, target, options, dtype, right):
    logits, target = torch.tensor(logits, dtype=dtype, device=device), torch.tensor(target, device=device)
    before = logits.clone()
    for loss in (cross_entropy(logits, target, **options), cross_entropy_and_grad(logits, target, **options)[0]):
        assert loss.dtype == torch.float32
        fkverify.assert_ulp(loss, torch.tensor(right, dtype=torch.float64), 4)
    assert torch.equal(logits, before)


def test_gradients_that_others_got_wrong(device):
    def gradient(x, prepare, target, upstream=None, **options):
        x = torch.tensor(x, dtype=torch.float32, device=device, requires_grad=True)
        loss = cross_entropy(prepare(x), torch.tensor(target, device=device), **options)
        return torch.autograd.grad(loss, x, upstream and x.new_tensor(upstream))[0].flatten().tolist()

    assert gradient([[0, 0], [0, 0]], lambda x: x, [0, 0], [0, 1], reduction="none") == [0, 0, -0.5, 0.5]
    assert gradient([[1, 3], [2, 4]], torch.t, [0, 1]) == pytest.approx([-0.3655, 0.1345, 0.3655, -0.1345], abs=1e-4)
    assert gradient([[1, 0]], lambda x: x.softmax(1), [0]) == pytest.approx([-0.152, 0.152], abs=1e-3)
    assert gradient([[1, 0]], lambda x: x, [-100]) == [0, 0]


def test_the_fp32_gradient_at_a_real_vocabulary_is_within_8_ulp(device):
    logits = (3 * torch.randn(4, 128256, device=device)).requires_grad_()
    target = torch.randint(128256, (4,), device=device)
    cross_entropy(logits, target).backward()
    for name, where, exact in reference.evaluate(logits.detach(), target, d_loss=logits.new_ones(())):
        if name == "d_logits":
            fkverify.assert_ulp(logits.grad[where], exact.value, 8)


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
def test_the_fused_gradient_in_place(device, view):
    source = torch.randn(5, 3001, device=device, requires_grad=True).bfloat16().exp()
    logits = view(source)
    target = torch.arange(len(logits), device=device) % 5
    loss, gradient = cross_entropy_and_grad(logits, target, softcap=5.0)
    again, written = cross_entropy_and_grad(logits, target, softcap=5.0, inplace=True)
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


def test_the_kernels_never_read_a_target_out_of_range(emulated):
    problem = _launch.Problem(
        torch.ones(2, 4), torch.tensor([0, 2**40]), torch.ones(4), _launch.Options(-100, "none", 0, None, 0)
    )
    with pytest.raises(RuntimeError, match="target is out of range"):  # and not OutOfBounds
        _launch.forward(problem, torch.empty(2), torch.empty(_launch.state_size(2)))


@pytest.mark.gpu
def test_a_target_out_of_range_stops_the_gpu():
    code = (
        "import torch; from fkverify.kernels.cross_entropy import cross_entropy as f;"
        "f(torch.ones(1, 4, device='cuda'), torch.tensor([4], device='cuda')).item()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode and "target is out of range" in done.stderr + done.stdout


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
    ],
)
def test_bad_arguments(device, change, error, words):
    logits, target = torch.ones(2, 3, device=device), torch.zeros(2, dtype=torch.long, device=device)
    with pytest.raises(error, match=words):
        cross_entropy(**{"logits": logits, "target": target, **change(logits, target)})


def test_warps_follow_dtype_and_architecture():
    assert [_launch.row_warps(*key) for key in (("sm_100", 2), ("sm_90", 4), ("gfx942", 2))] == [8, 16, 16]
