"""What `fkverify check linear_cross_entropy` does not show: memory, ignored rows, autograd's corners and bad input."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fkverify.hooks.dispatch import TorchDispatchMode, tree_leaves
from fkverify.kernels.cross_entropy import linear_cross_entropy
from fkverify.kernels.cross_entropy._linear._ranges import Ranges


def operands(device, rows=80, hidden=32, classes=1600, dtype=torch.bfloat16):
    """By default the classes take all three ways: in the weight's gradient, in the buffer, and computed again."""
    torch.manual_seed(0)
    x, weight = torch.randn(rows, hidden, device=device), torch.randn(classes, hidden, device=device) / 2
    return (
        x.to(dtype).requires_grad_(),
        weight.to(dtype).requires_grad_(),
        torch.randint(classes, (rows,), device=device),
    )


def exact_gradients(x, weight, target):
    wide = [each.detach().double().requires_grad_() for each in (x, weight)]
    return torch.autograd.grad(F.cross_entropy(F.linear(*wide), target), wide)


def error(got, exact):
    return float((got - exact).norm() / exact.norm())


sizes = st.integers(1, 3000)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 300_000), sizes, sizes, st.integers(0, 2**34))
def test_no_step_overwrites_terms_that_are_still_needed(classes, hidden, pitch, buffer):
    ranges = Ranges.of(classes, 8 * hidden, 16 * pitch, 256, True, buffer)
    parts = [*ranges.steps(), *ranges.after_lodged()]
    assert [part.start for part in parts] == [0, *(part.stop for part in parts[:-1])] and parts[-1].stop == classes
    assert all(step.stop * ranges.hidden <= ranges.lodging_start + step.start * ranges.pitch for step in ranges.steps())
    assert all(part.start % 256 == 0 for part in ranges.after_lodged())


@pytest.mark.parametrize("buffer_bytes", [None, 0, 1 << 30])
def test_the_gradients_are_nearer_than_with_stored_logits(device, buffer_bytes):
    x, weight, target = operands(device)
    ours = torch.autograd.grad(linear_cross_entropy(x, weight, target, buffer_bytes=buffer_bytes), (x, weight))
    theirs = torch.autograd.grad(F.cross_entropy(F.linear(x, weight).float(), target), (x, weight))
    for got, other, exact in zip(ours, theirs, exact_gradients(x, weight, target), strict=True):
        assert 1.25 * error(got, exact) < error(other, exact)


def test_no_tensor_has_room_for_the_logits(device):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.size = max(self.size, *(each.nbytes for each in tree_leaves(result) if torch.is_tensor(each)), 0)
            return result

    x, weight, target = operands(device, rows=128, hidden=16, classes=4096)
    with Largest() as largest:
        linear_cross_entropy(x, weight, target).backward()
    assert weight.nbytes <= largest.size <= 128 * 4096 * 2 / 4


def test_a_second_backward_pass_gives_the_same_bits(device):
    x, weight, target = operands(device)
    loss = linear_cross_entropy(x, weight, target)
    first, second = (torch.autograd.grad(loss, (x, weight), retain_graph=keep) for keep in (True, False))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("learns", [0, 1])
def test_with_a_frozen_operand(device, learns):
    *tensors, target = operands(device)
    tensors[1 - learns].requires_grad_(False)
    (gradient,) = torch.autograd.grad(linear_cross_entropy(*tensors, target), tensors[learns])
    assert error(gradient, exact_gradients(*tensors, target)[learns]) < 2.5e-3


def test_tied_weights_and_leading_dimensions(device):
    _, weight, target = operands(device, dtype=torch.float32, classes=300)
    tokens, labels = target.view(4, 20), target.roll(1).view(4, 20)
    got = linear_cross_entropy(weight[tokens], weight, labels, reduction="none")
    wanted = F.cross_entropy(F.linear(weight[tokens], weight).mT, labels, reduction="none")
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss.square().mean(), weight)) for loss in (got, wanted)))


def test_ignored_rows_are_not_read_and_change_no_bit(device):
    x, weight, target = operands(device, rows=200, classes=300)
    target[torch.rand(200, device=device) < 0.8] = -100
    spoiled = x.detach().masked_fill((target < 0)[:, None], torch.nan).requires_grad_()
    clean, other = (
        torch.autograd.grad(linear_cross_entropy(each, weight, target), (each, weight)) for each in (x, spoiled)
    )
    assert all(map(torch.equal, clean, other)) and not clean[0][target < 0].any()


def test_in_fp32_the_roundings_of_repeated_rows_do_not_pile_up(device):
    """In one chain of 512 equal terms, the worst of these sums is wrong by over 100 u. Here 16 and 32 are chained."""
    x, weight, target = operands(device, rows=1, hidden=8, classes=64, dtype=torch.float32)
    one, many = (
        torch.autograd.grad(linear_cross_entropy(x.expand(rows, 8), weight, target.expand(rows)), weight)[0]
        for rows in (1, 512)
    )
    assert (many / one - 1).abs().max() < (16 + 32) / 2 * 2**-24


def test_a_nan_in_a_row_that_counts_shows(device):
    x, weight, target = operands(device, rows=3, classes=70)
    x.data[1, 0] = torch.nan
    loss = linear_cross_entropy(x, weight, target, reduction="none")
    d_x, d_weight = torch.autograd.grad(loss.sum(), (x, weight))
    assert loss.isnan().tolist() == d_x.isnan().all(1).tolist() == [False, True, False] and d_weight.isnan().all()


def test_fp16_keeps_the_gradients_of_a_tiny_upstream(device):
    """Each logit's own gradient is far below fp16's range here, and its products with the weight are not."""
    x, weight, target = operands(device, rows=3, classes=70, dtype=torch.float16)
    x.data /= 1024
    weight.data *= 1024
    (d_x,) = torch.autograd.grad(linear_cross_entropy(x, weight, target) * 2.0**-22, x)
    assert error(d_x.double() * 2**22, exact_gradients(x, weight, target)[0]) < 2e-3


def test_autocast(device):
    x, weight, target = operands(device, rows=3, classes=70, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        loss = linear_cross_entropy(x, weight, target)
    assert torch.equal(loss, linear_cross_entropy(x.bfloat16(), weight.bfloat16(), target))
    assert torch.autograd.grad(loss, weight)[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"input": torch.zeros(3, 5)}, r"input must have shape \[..., 4\]"),
        ({"input": torch.zeros(3, 4).half()}, "input has dtype torch.float16 but linear_weight has torch.float32"),
        ({"linear_weight": torch.zeros(6, 2, 4)}, r"linear_weight must have shape \[classes, features\]"),
        ({"target": torch.zeros(3, 6)}, "target has dtype torch.float32"),
        ({"target": torch.tensor([0, 1])}, r"needs class indices of shape \[3\]"),
        ({"target": torch.tensor([0, 6, 1])}, r"target\[1\] is 6, which is out of range for 6 classes"),
        ({"linear_bias": torch.zeros(4)}, r"linear_bias must have shape \[6\]"),
        ({"weight": torch.ones(6, requires_grad=True)}, "weight requires a gradient"),
        ({"reduction": "max"}, "reduction must be"),
        ({"label_smoothing": 2}, "label_smoothing must be between 0 and 1"),
        ({"buffer_bytes": -1}, "buffer_bytes must be None or an int"),
        ({"backend": "cuda"}, "linear_cross_entropy: backend must be one of"),
    ],
)
def test_bad_input(emulated, change, words):
    good = {"input": torch.zeros(3, 4), "linear_weight": torch.zeros(6, 4), "target": torch.tensor([0, 1, 2])}
    with pytest.raises((TypeError, ValueError, IndexError), match=words):
        linear_cross_entropy(**good | change)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_number_of_ignored_rows():
    x, weight, target = operands("cuda", rows=300)

    def step():
        return torch.autograd.grad(linear_cross_entropy(x, weight, target), (x, weight))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    target[::2] = -100
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.gpu
def test_past_2_to_the_31_logits():
    x, weight, target = operands("cuda", rows=16500, hidden=64, classes=140_000)
    got = torch.autograd.grad(linear_cross_entropy(x, weight, target, buffer_bytes=1 << 33), (x, weight))
    parts = [exact_gradients(rows, weight, labels) for rows, labels in zip(x.chunk(15), target.chunk(15), strict=True)]
    exact = torch.cat([part[0] for part in parts]) / 15, sum(part[1] for part in parts) / 15
    assert max(map(error, got, exact)) < 2.5e-3
