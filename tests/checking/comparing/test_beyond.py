"""Each wrong kernel here is right on its example. Its finding prints a contract, and that contract settles it."""

import copy
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import fkverify
from fkverify import Contract


def whole_tiles(x):
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    count = x.numel() // 64 * 64
    out.view(-1)[:count] = 2 * x.flatten()[:count]
    return out


def attention(q, k, v, floor=-torch.inf):
    scores = q @ k.T / 4
    weights = (scores - scores.amax(-1, keepdim=True).clamp_min(floor)).exp()
    return weights @ v / weights.sum(-1, keepdim=True).clamp_min(1e-30)


def added_at(x, index, repeats=True):
    return x.new_zeros(40, x.shape[1]).index_put((index,), x, accumulate=repeats)


def masked_mean(x, mask):
    return (x * mask).sum(-1) / mask.sum(-1).clamp_min(1)


def of_a_prefix(x, mask):
    return masked_mean(x, torch.arange(x.shape[1], device=x.device) < mask.sum(-1, keepdim=True))


def up_to(x, lengths):
    return (x * (torch.arange(x.shape[1], device=x.device) < lengths[:, None])).sum(-1)


def by_segments(x, offsets):
    return torch.stack([x[start:end].sum(0) for start, end in itertools.pairwise(offsets.tolist())])


def gathered_loss(x, labels):
    return -x.log_softmax(-1).gather(1, labels.clamp_min(0)[:, None]).mean()


def softplus(x):
    return torch.where(x > 20, x, (1 + x.clamp_max(20).exp()).log())


# The kernel, its reference, the example, and the field that settles it.
WRONG = {
    "a tile's edge": (whole_tiles, lambda x: 2 * x, lambda: [randn(4, 16)], "other_sizes"),
    "one row": (lambda x: x.squeeze().sum(-1), lambda x: x.sum(-1), lambda: [randn(8, 20)], "other_sizes"),
    "a second batch": (lambda x: x[:1].expand_as(x) * 2, lambda x: x * 2, lambda: [randn(1, 5, 9)], "other_sizes"),
    "a capped grid": (
        lambda x: F.pad(x[:4096], (0, 0, 0, max(len(x) - 4096, 0))),
        lambda x: x + 0,
        lambda: [randn(4, 300)],
        "other_sizes",
    ),
    "a factor's sign": (lambda x, a: F.relu(a * x), lambda x, a: a * F.relu(x), lambda: [randn(8, 20), 0.5], "keep"),
    "a number beside large values": (
        lambda x, beta: torch.where(x * beta > 20, x * beta, F.softplus(x, beta)),
        F.softplus,
        lambda: [randn(8, 20), 1.0],
        "keep",
    ),
    "a flag beside a tile's edge": (
        lambda x, flag: x * 3 if flag else whole_tiles(x),
        lambda x, flag: x * (3 if flag else 2),
        lambda: [randn(1, 64), True],
        "other_sizes",
    ),
    "a shift of 0": (lambda x, n: x.roll(n or 1), lambda x, n: x.roll(n), lambda: [randn(20), 3], "keep"),
    "an fp64 number in fp32": (
        lambda x, scale: x * torch.tensor(scale, dtype=torch.float32).item(),
        torch.mul,
        lambda: [randn(8, 20).double(), 0.5],
        "keep",
    ),
    "soft labels": (
        lambda x, t: F.binary_cross_entropy_with_logits(x, t.round()),
        F.binary_cross_entropy_with_logits,
        lambda: [randn(8, 20), torch.randint(2, (8, 20)).float()],
        "keep",
    ),
    "a label that is looked for": (
        lambda x, t: x * len(t),
        lambda x, t: x * (t != -100).sum(),
        lambda: [randn(8, 20), torch.randint(9, (30,))],
        "keep",
    ),
    "a long row": (lambda x: x[:, :2048].sum(-1), lambda x: x.sum(-1), lambda: [randn(4, 30)], "other_sizes"),
    "the other sign": (lambda x: x + 0, F.relu, lambda: [torch.rand(8, 20)], "like_example"),
    "a weight's sign": (lambda x, w: x * w.abs(), torch.mul, lambda: [randn(8, 20), torch.ones(20)], "like_example"),
    "whole numbers": (lambda x: x + 0, F.relu, lambda: [torch.arange(60.0).reshape(6, 10)], "like_example"),
    "a far clamp": (torch.mul, lambda x, y: x * y.clamp(max=900), lambda: [randn(8, 20), randn(8, 20)], "like_example"),
    "a finite -inf": (
        lambda *qkv: attention(*qkv, -1e9),
        attention,
        lambda: [randn(9, 16) for _ in "qkv"],
        "like_example",
    ),
    "a finite -inf in padding": (
        lambda x: F.pad(x, (0, -x.shape[1] % 16), value=-1e9).amax(-1),
        lambda x: x.amax(-1),
        lambda: [randn(8, 32)],
        "like_example",
    ),
    "a second head": (lambda x: x[:, :1].expand_as(x) * 2, lambda x: x * 2, lambda: [randn(3, 1, 9)], "other_sizes"),
    "a sum into zeros": (
        lambda x, total: total.copy_(x),
        lambda x, total: total.add_(x),
        lambda: [randn(8, 20), torch.zeros(8, 20)],
        "keep",
    ),
    "large integers": (lambda n: n.float().long() + 1, lambda n: n + 1, lambda: [torch.randint(99, (50,))], "keep"),
    "a small result": (softplus, F.softplus, lambda: [randn(8, 200)], "approximates"),
    "a number": (lambda x, scale: x + 0, torch.mul, lambda: [randn(8, 20), 1.0], "keep"),
    "an epsilon": (
        lambda x, eps: x / (x.abs() + 1e-9),
        lambda x, eps: x / (x.abs() + eps),
        lambda: [randn(8, 20), 1e-9],
        "keep",
    ),
    "a default": (lambda x, scale=1.0: x + 0, lambda x, scale=1.0: x * scale, lambda: [randn(8, 20)], "keep"),
    "a flag": (
        lambda x, lower: x.tril(),
        lambda x, lower: x.tril() if lower else x + 0,
        lambda: [randn(9, 9), True],
        "keep",
    ),
    "a flag that adds a result": (
        lambda x, total=False: (x * 2, None),
        lambda x, total=False: (x * 2, x.sum(-1) if total else None),
        lambda: [randn(8, 20)],
        "keep",
    ),
    "a number for None": (
        lambda x, scale=None: x * 2,
        lambda x, scale=None: x * (scale or 2),
        lambda: [randn(8, 20)],
        "keep",
    ),
    "a tensor for None": (
        lambda x, w, bias: F.linear(x, w),
        F.linear,
        lambda: [randn(8, 20), randn(5, 20), None],
        "keep",
    ),
    "a number of 0": (lambda x, scale: x * (scale or 1), torch.mul, lambda: [randn(8, 20), 0.5], "keep"),
    "a number past 1": (lambda x, slope: x.maximum(x * slope), F.leaky_relu, lambda: [randn(8, 20), 0.1], "keep"),
    "fp16 for long rows": (
        lambda x: x.half().float() * 2 if x.shape[1] > 1024 else x * 2,
        lambda x: x * 2,
        lambda: [randn(8, 20)],
        "other_sizes",
    ),
    "an axis": (lambda x, dim: x.softmax(-1), lambda x, dim: x.softmax(dim), lambda: [randn(8, 20), -1], "keep"),
    "repeats": (lambda *args: added_at(*args, False), added_at, lambda: [randn(6, 5), torch.randperm(39)[:6]], "keep"),
    "the last index": (
        lambda x, at: x[at.clamp_max(len(x) - 2)],
        lambda x, at: x[at],
        lambda: [randn(50, 6), torch.randint(40, (9,))],
        "keep",
    ),
    "ignore_index": (gathered_loss, F.cross_entropy, lambda: [randn(9, 20), torch.randint(20, (9,))], "keep"),
    "a mask with holes": (
        of_a_prefix,
        masked_mean,
        lambda: [randn(6, 20), torch.arange(20) < torch.arange(3, 9)[:, None]],
        "keep",
    ),
    "lengths": (lambda x, lengths: x.sum(-1), up_to, lambda: [randn(6, 20), torch.full((6,), 20)], "keep"),
    "offsets": (
        lambda x, offsets: x.unflatten(0, (3, -1)).sum(1),
        by_segments,
        lambda: [randn(30, 5), torch.arange(0, 31, 10)],
        "keep",
    ),
    "negative integers": (
        lambda n: n.div(3, rounding_mode="trunc"),
        lambda n: n // 3,
        lambda: [torch.randint(99, (50,))],
        "keep",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_kernel_that_is_right_only_on_its_example(quick, name):
    kernel, reference, make, field = WRONG[name]
    example = make()
    torch.testing.assert_close(*(function(*copy.deepcopy(example)) for function in (kernel, reference)))
    (found,) = quick(kernel, reference, example).findings
    said = re.fullmatch(r"the example itself was right; if that is meant, say (Contract\(.*\))", found.notes[-1])
    assert said and field in said[1], found
    assert not quick(kernel, reference, example, contract=eval(said[1])).findings


def test_a_variants_finding_replays_and_a_tensor_that_is_read_is_listed(quick):
    run = quick(*WRONG["a flag that adds a result"][:2], [randn(8, 20)])
    assert [found.kind for found in fkverify.replay(run).findings] == ["shape"]

    def reference(x, residual=None):
        return x * 2 if residual is None else x * 2 + residual

    def kernel(x, residual=None):  # it does not broadcast
        return x * 2 if residual is None else (x * 2).add(F.pad(residual.flatten(), (0, 160))[:160].view(8, 20))

    run = quick(kernel, reference, [randn(8, 20)])
    assert run.ok and "other values of residual than None" in [gap.what for gap in run.not_covered]


def test_fp64_gets_values_that_fp32_lacks(quick):
    run = quick(lambda x: x.float().double() * 2, lambda x: x * 2, [randn(8, 20).double()])
    assert [found.kind for found in run.findings] == ["budget"]


def only_for(condition, function):
    """A kernel that is wrong in silence where the condition fails."""
    return lambda *args: function(*args) * (1 if condition(*args) else 2)


def decayed(x, decay):
    states = [x[0]]
    for row, factor in zip(x[1:], decay[1:], strict=True):
        states.append(states[-1] * factor + row)
    return torch.stack(states)


def stored(cache, slots, x):
    cache[slots] = x


def mixed(x, experts):
    return sum(x * (experts == expert).sum(-1, keepdim=True) * expert for expert in range(4))


# The reference, the example, and what every call must keep of it.
KEPT = {
    "equal sizes": (torch.mul, lambda: [randn(12, 12), randn(12)], lambda x, w: x.shape[0] == x.shape[1]),
    "multiples": (torch.exp, lambda: [randn(3, 24)], lambda x: x.shape[1] % 8 == 0),
    "a size that is split": (lambda x: torch.mul(*x.chunk(2, -1)), lambda: [randn(3, 20)], lambda x: x.shape[1] == 20),
    "a size that is reshaped": (
        lambda x: x.reshape(len(x), x.shape[1] // 2, 2).sum(-1),
        lambda: [randn(3, 20)],
        lambda x: x.shape[1] == 20,
    ),
    "a scalar that is a size": (lambda x, n: x + 1, lambda: [randn(3, 20), 60], lambda x, n: n == x.numel()),
    "normalised rows": (torch.sqrt, lambda: [randn(6, 9).softmax(-1)], lambda p: (p.sum(-1) - 1).abs().le(1e-3).all()),
    "a logarithm's argument": (torch.log1p, lambda: [torch.rand(6, 9)], lambda x: (x > -1).all()),
    "a decay below 0": (
        lambda x, g: x * g.exp(),
        lambda: [randn(6, 9), -torch.rand(6, 9)],
        lambda x, g: (g <= 0).all(),
    ),
    "a decay below 1": (decayed, lambda: [randn(20, 4), torch.rand(20, 4)], lambda x, a: not ((a < 0) | (a > 1)).any()),
    "distinct experts": (
        mixed,
        lambda: [randn(30, 5), torch.rand(30, 4).topk(2).indices],
        lambda x, e: (e.sort(-1).values.diff() > 0).all(),
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_structure_is_kept(quick, name):
    reference, make, condition = KEPT[name]
    run = quick(only_for(condition, reference), reference, make(), contract=Contract(empty=False))
    assert run.ok, str(run)


def test_slots_that_are_written_stay_distinct(quick):
    seen = []

    def kernel(cache, slots, x):
        seen.append((len(slots), len(slots.unique()), int(slots.max()) == len(cache) - 1))
        stored(cache, slots, x)

    assert quick(kernel, stored, (randn(30, 6), torch.randperm(29)[:7], randn(7, 6))).ok
    assert all(count == distinct for count, distinct, _ in seen) and len(set(seen)) > 3


def test_raising_declines_a_size_and_a_layout_unless_strides_are_promised(quick):
    def kernel(x):
        return x.view(8 * 20).view(8, 20) * 2

    run = quick(kernel, lambda x: x * 2, (randn(8, 20),))
    assert run.ok and {"other values of x.shape[1]", "strided tensors"} <= {gap.what for gap in run.not_covered}

    def asserting(x):
        assert x.is_contiguous()
        return x * 2

    assert quick(asserting, lambda x: x * 2, (randn(8, 20),), contract=Contract(strided=True)).exit_code == 1


def test_heads_and_tokens_that_are_swapped_in_memory(quick):
    def kernel(x):
        assert x.stride(-1) == 1
        return x * (2 if x.stride(1) >= x.stride(2) else 3)

    assert quick(kernel, lambda x: x * 2, (randn(2, 3, 5, 8),)).exit_code == 1


def test_rounding_is_no_finding_beyond_the_example_and_a_finding_there_replays(quick):
    run = quick(whole_tiles, lambda x: 2 * x, (randn(4, 16),))
    assert run.findings[0].case.beyond == "sizes" and not any(row.over_budget for row in run.rows)
    assert fkverify.replay(run).exit_code == 1 and fkverify.replay(run, target=lambda x: x + x).ok


def test_a_listed_size_runs_or_nothing_is_verified(quick):
    def inputs(n):
        return randn(4, n)

    def declining(x):
        assert x.shape[1] < 500
        return x.sum(-1)

    def total(x):
        return x.sum(-1)

    assert quick(lambda x: x[:, :70000].sum(-1), total, inputs, sizes={"n": [100, 70001]}).exit_code == 1
    assert "n = 600" in quick(declining, total, inputs, sizes={"n": [100, 200, 600]}).why_unverified()
    assert "costs too much" in quick(total, total, inputs, sizes={"n": [100, 2**33]}).why_unverified()
    assert "most cases" in quick(declining, total, inputs, sizes={"n": range(1, 10000)}).why_unverified()


def test_a_target_that_declines_nearly_all_values_is_not_verified(quick):
    x = randn(8, 20)

    def kernel(given):
        if given.shape == x.shape and not torch.equal(given, x):
            raise ValueError("only the example")
        return given * 2

    assert "most cases" in quick(kernel, lambda x: x * 2, (x,)).why_unverified()


class _NarrowWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        total = torch.zeros_like(weight)
        for part in (x.float() * upstream).split(128):
            total = (total + part.sum(0)).to(weight.dtype)
        return upstream * weight, total


def test_a_weights_gradient_is_summed_over_as_many_rows_as_sizes_allow(quick):
    def inputs(rows):
        return randn(rows, 8).bfloat16(), randn(8).bfloat16().requires_grad_()

    (found,) = quick(_NarrowWeightGradient.apply, torch.mul, inputs, sizes={"rows": range(60, 60061, 60000)}).findings
    assert (found.kind, found.output) == ("budget", "d_arg1") and found.case.options["rows"] > 4096


def test_batch_invariance(quick):
    def by_the_batch(x, weight):
        parts = (x * weight).chunk(2 if len(x) > 200 else 1, -1)
        return sum(part.double().sum(-1).float() for part in parts)

    def steady(x, weight):
        return (x * weight).double().sum(-1).float()

    example, contract = (randn(12, 30), randn(30)), Contract(batch_invariant=True)
    assert quick(by_the_batch, steady, example).ok and quick(steady, steady, example, contract=contract).ok
    run = quick(by_the_batch, steady, example, contract=contract)
    assert (
        [found.kind for found in run.findings] == [found.kind for found in fkverify.replay(run).findings] == ["batch"]
    )
    assert "batch invariance" in quick(torch.sum, torch.sum, (randn(12, 30),), contract=contract).why_unverified()
