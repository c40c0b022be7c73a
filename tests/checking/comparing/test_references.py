"""Whatever PyTorch runs in float64 is a reference: its own narrow form passes, and a wrong one fails."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fkverify import CannotVerify, Contract
from fkverify.checking import glance, measuring

ON_THE_EXAMPLE = Contract(other_sizes=False, like_example=True, strided=False, huge=False)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def recurrence(x, decay):
    states = [x[0]]
    for row, factor in zip(x[1:], decay[1:], strict=True):
        states.append(states[-1] * factor + row)
    return torch.stack(states)


def solve(a, b):
    return torch.linalg.solve_triangular(a.tril(-1) / 8, b, upper=False, unitriangular=True)


REFERENCES = {
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        lambda: (randn(2, 12, 16), randn(1, 12, 16), randn(1, 12, 16)),
    ),
    "convolution": (F.conv2d, lambda: (randn(1, 3, 8, 8), randn(4, 3, 3, 3))),
    "pooling": (lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2), lambda: (randn(2, 8, 8),)),
    "cumprod": (lambda x: x.cumprod(-1), lambda: (torch.rand(4, 12).requires_grad_(),)),
    "logcumsumexp": (lambda x: x.logcumsumexp(-1), lambda: (randn(4, 12),)),
    "triangular solve": (solve, lambda: (randn(6, 6), randn(6, 8))),
    "complex": (lambda z, w: torch.fft.fft(z * w), lambda: (randn(4, 16, dtype=torch.complex64), torch.randn(16))),
    "a test for NaN inside an op": (torch.xlogy, lambda: (torch.rand(8, 16), torch.rand(8, 16))),
    "a window's mean": (lambda x: F.avg_pool3d(x, 3, 2, 1), lambda: (torch.rand(1, 2, 9, 9, 17),)),
    "a scattered maximum": (
        lambda x: x[0].scatter_reduce(0, torch.zeros_like(x[1], dtype=torch.int64), x[1] + x[1].sgn(), "amax"),
        lambda: (randn(2, 16),),
    ),
    "recurrence": (recurrence, lambda: (randn(8, 16), torch.rand(8, 16))),
    "top k": (lambda x: x.topk(3).values.softmax(-1), lambda: (randn(8, 16),)),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_pytorch_passes_and_one_percent_fails(quick, name):
    reference, example = REFERENCES[name]
    quick(reference, reference, example()).assert_ok()
    wrong = quick(lambda *args: reference(*args) * 1.01, reference, tuple(x.detach() for x in example()))
    (found,) = wrong.findings
    if name == "complex":  # which cannot be followed with roundings off
        assert found.kind == "budget"
    else:
        assert found.kind == "logic" and "constant factor, 1.01" in str(wrong)


def test_a_reference_is_tried_only_in_the_dtypes_asked_for(quick):
    def masked(x, hidden):
        return x.masked_fill(hidden, -1e30).softmax(-1)

    run = quick(masked, masked, (torch.randn(4, 16).bfloat16(), torch.arange(16) > 9))
    assert run.ok and {row.dtype for row in run.rows} == {"bf16"}


def test_a_wider_result_is_measured_with_a_note_and_a_narrower_one_is_a_finding(quick):
    wider = quick(lambda x: x.float().exp(), torch.exp, (torch.randn(64).bfloat16(),))
    assert wider.ok and any("wider than the reference's" in gap.reason for gap in wider.not_covered)
    narrower = quick(lambda x: x.exp().bfloat16(), torch.exp, (torch.randn(64),))
    assert [found.kind for found in narrower.findings] == ["dtype"]


def test_a_size_that_the_reference_rejects_is_left_out_unless_it_is_listed(quick):
    def halves(x):
        return x.unflatten(-1, (2, x.shape[-1] // 2)).prod(-2)

    run = quick(halves, halves, lambda n: torch.randn(8, n), sizes={"n": range(63, 67)})
    assert run.ok and any(gap.what == "sizes that the reference rejects" for gap in run.not_covered)
    run = quick(halves, halves, lambda n: torch.randn(8, n), sizes={"n": [7, 64, 66]})
    assert "the size n = 7 could not be checked" in run.why_unverified()


class Scaled(torch.nn.Module):
    def __init__(self, learns=True):
        super().__init__()
        self.weight, self.learns = torch.nn.Parameter(torch.randn(16)), learns
        self.register_buffer("shift", torch.randn(16))

    def forward(self, x):
        return x * (self.weight if self.learns else self.weight.detach() + 0 * self.weight) + self.shift


def test_a_modules_parameters_are_shared_and_checked(quick):
    run = quick(Scaled(), Scaled(), (randn(4, 16),))
    assert run.ok and {row.output for row in run.rows} == {"out", "d_x", "d_self.weight"}
    assert [found.output for found in quick(Scaled(learns=False), Scaled(), (randn(4, 16),)).findings] == [
        "d_self.weight"
    ]


@pytest.mark.parametrize(
    ("reference", "example", "words"),
    [
        (lambda x: F.dropout(x), torch.ones(8), "draws random numbers"),
        (lambda x: None, torch.ones(8), "returns no tensor"),
        (lambda x: x @ x[:3], torch.ones(8), "the reference raised"),
        (torch.exp, (1.0,), "has no tensor"),
        (torch.exp, None, "needs an example"),
        (Scaled, torch.ones(16), "give an instance"),
    ],
)
def test_bad_usage_names_its_cause(quick, reference, example, words):
    with pytest.raises(CannotVerify, match=words):
        quick(torch.exp, reference, example)


def test_a_result_whose_shape_depends_on_the_values(quick):
    def positive(x):
        return x[x > 0] * 3

    def lossy(x):
        return torch.cat([positive(x), x])[: len(positive(example))]

    example = torch.randn(30, requires_grad=True)
    run = quick(positive, positive, (example,))
    assert run.ok, str(run)
    assert [found.kind for found in quick(lossy, positive, (example,)).findings] == ["shape"]
    assert quick(torch.unique, torch.unique, (example.detach(),)).ok


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize(("factor", "code"), [(1.0, 0), (1.001, 1)])
def test_an_example_gets_the_logic_test_however_small_or_large_its_values(quick, scale, factor, code):
    example = (torch.randn(8, 32) * scale).bfloat16(), torch.randn(32).bfloat16()
    run = quick(lambda x, w: (x.float() * w * factor).to(x.dtype), torch.mul, example)
    assert run.exit_code == code and {found.kind for found in run.findings} <= {"logic"}


@pytest.mark.parametrize(("dtype", "code"), [(torch.bfloat16, 0), (torch.float32, 1)])
def test_a_sum_at_indices_may_round_after_each_addition_only_if_the_reference_does(quick, dtype, code):
    def summed(x, dtype):
        places = torch.arange(len(x), device=x.device) % 64
        return x.new_zeros(64, dtype=dtype).index_add(0, places, x.to(dtype)).to(x.dtype)

    run = quick(lambda x: summed(x, torch.bfloat16), lambda x: summed(x, dtype), (torch.rand(12800).bfloat16(),))
    assert run.exit_code == code


@pytest.mark.parametrize("is_for_the_first", [True, False])
def test_a_tie_among_many_may_go_to_either_end(quick, is_for_the_first):
    def kernel(x):
        order = x.floor().sort(stable=True, descending=is_for_the_first).indices
        return (order[:, :8] if is_for_the_first else order[:, -8:]).sort().values

    assert not quick(kernel, lambda x: x.floor().topk(8).indices.sort().values, (torch.full((4, 512), 0.5),)).findings


@pytest.mark.parametrize(("shift", "code"), [(0, 0), (1, 1)])
def test_an_index_that_pytorch_chooses_too_is_one_side_of_a_tie(quick, shift, code):
    """In fp32 the scores of 16-bit inputs tie where the sigmoid saturates, and an unsorted choice puts ties last."""

    def chosen(x, bias):
        return (x.float().sigmoid() + bias.float()).topk(8, sorted=False).indices

    example = (torch.randn(32, 256) * 40).bfloat16(), torch.randint(3, (256,)).bfloat16()
    assert quick(lambda x, bias: chosen(x, bias) + shift, chosen, example).exit_code == code


def stable_top(x, k=2):
    return x.sort(stable=True, descending=True).indices[:, :k].contiguous()


@pytest.mark.parametrize(
    "reference", [lambda x: x.topk(2).indices, lambda x: x.argsort(descending=True)[:, :2].int()], ids=["topk", "sort"]
)
@pytest.mark.parametrize("fault", [None, "twice", "between"])
def test_tied_indices_must_be_distinct_and_among_the_tied(quick, reference, fault):
    def kernel(x):
        first, second = stable_top(x).T
        is_tied = x.gather(1, first[:, None])[:, 0] == x.gather(1, second[:, None])[:, 0]
        wrong = {None: second, "twice": first, "between": (first + second) // 2}[fault]
        return torch.stack([first, torch.where(is_tied, wrong, second)], 1).to(reference(x).dtype)

    (x := torch.randn(32, 16))[0, [3, 7]] = 5
    run = quick(kernel, reference, (x,), contract=ON_THE_EXAMPLE)
    assert run.exit_code == bool(fault)


def test_any_indices_are_right_in_a_row_of_equal_scores(quick):
    example = (torch.randn(2048, 16).bfloat16(),)
    assert quick(stable_top, lambda x: x.softmax(-1).topk(2).indices, example, contract=ON_THE_EXAMPLE).ok


def test_large_integers_do_not_tie(quick):
    def kernel(x, keys):
        return x * 2, keys.double().argsort(stable=True)

    example = torch.randn(8), 2**60 + torch.randperm(64)
    assert quick(kernel, lambda x, keys: (x * 2, keys.argsort()), example, contract=ON_THE_EXAMPLE).findings


@pytest.mark.parametrize(("is_sorted", "is_paired", "code"), [(False, True, 0), (False, False, 1), (True, True, 1)])
def test_an_unsorted_top_k_has_any_order_in_which_its_values_follow(quick, is_sorted, is_paired, code):
    def kernel(x):
        values, indices = x.topk(8)
        return values.flip(1) if is_paired else values, indices.flip(1)

    example = (torch.randn(16, 64, requires_grad=True),)
    assert quick(kernel, lambda x: tuple(x.topk(8, sorted=is_sorted)), example).exit_code == code


@pytest.mark.parametrize("keeps_the_tied", [False, True])
def test_a_router_may_break_the_ties_of_a_softmax_by_position_but_keeps_only_k(quick, keeps_the_tied):
    def reference(x, experts):
        weights, indices = (x if keeps_the_tied else x.softmax(-1)).topk(2)
        weights = weights.softmax(-1) if keeps_the_tied else weights / weights.sum(-1, keepdim=True)
        return (weights[..., None] * experts[indices]).sum(1)

    def kernel(x, experts):
        scores = x.float().gather(1, indices := stable_top(x, 3))
        weights = scores[:, :2].softmax(-1)
        third = weights[:, 1:] * (scores[:, 1:2] == scores[:, 2:]) * keeps_the_tied
        return (torch.cat([weights, third], 1)[..., None] * experts.float()[indices]).sum(1).to(x.dtype)

    example = torch.randn(1024, 16).bfloat16(), torch.randn(16, 32).bfloat16()
    run = quick(kernel, reference, example, contract=ON_THE_EXAMPLE)
    assert bool(run.findings) == keeps_the_tied and "approximates" not in str(run)


@pytest.mark.parametrize(
    "reference",
    [
        lambda total, rows, places: total.index_add(0, places, rows),
        lambda total, rows, places: total.clone().scatter_add_(0, places[:, None].expand_as(rows), rows),
    ],
    ids=["index_add", "scatter_add"],
)
def test_a_sum_of_rows_at_indices_may_round_after_each_addition(quick, reference):
    def kernel(total, rows, places):
        return total.index_add(0, places.int(), rows)  # with 32-bit indices the CPU rounds as a GPU does

    example = torch.randn(8, 64).bfloat16(), torch.randn(1024, 64).bfloat16(), torch.randint(8, (1024,))
    assert quick(kernel, reference, example, contract=ON_THE_EXAMPLE)


def test_a_sum_at_indices_may_come_in_any_order(quick):
    orders = torch.Generator().manual_seed(0)
    shuffled = [torch.randperm(12800, generator=orders).tolist() for _ in range(16)]

    def summed(x, order):
        order = torch.tensor(order, device=x.device)
        return x.new_zeros(64).index_add(0, order % 64, x[order])

    example = (torch.rand(12800).bfloat16(),)
    for own, other in zip(shuffled[:8], shuffled[8:], strict=True):
        assert quick(partial(summed, order=own), partial(summed, order=other), example, contract=ON_THE_EXAMPLE)


@pytest.mark.parametrize(("factor", "code"), [(1 + 2**-21, 0), (1.25, 1)])
def test_a_very_costly_reference_is_not_drawn_for_an_error_that_would_not_count(quick, monkeypatch, factor, code):
    monkeypatch.setattr(measuring, "_VERY_COSTLY", 0)
    monkeypatch.setattr(glance.Glance, "is_near", staticmethod(lambda accuracy: False))
    drawn, draw = [], measuring.Measuring._draw
    monkeypatch.setattr(measuring.Measuring, "_draw", lambda self, number: drawn.append(self) or draw(self, number))

    def kernel(x):
        return torch.from_numpy(x.cpu().numpy() * 3 * factor).to(x) if bool((x < 0).any()) else x * 3

    run = quick(kernel, lambda x: x * 3, (torch.rand(8, 64) + 1,), contract=Contract(other_sizes=False))
    assert bool(run.findings) == code and (code or not any(each.counts_only_gross for each in drawn))


def test_a_cases_float64_results_are_freed_without_the_collector(quick, monkeypatch):
    alive, start = weakref.WeakSet(), measuring.Measuring.__init__
    monkeypatch.setattr(measuring.Measuring, "__init__", lambda self, *args: alive.add(self) or start(self, *args))
    gc.disable()
    try:
        assert quick(torch.exp, torch.exp, (torch.randn(8, 8),), contract=ON_THE_EXAMPLE) and not alive
    finally:
        gc.enable()


def test_a_costly_reference_has_few_draws_for_a_few_elements_that_are_far_off(quick, monkeypatch):
    monkeypatch.setattr(measuring, "_COSTLY", 0)
    numbers, draw = set(), measuring.Measuring._draw
    monkeypatch.setattr(measuring.Measuring, "_draw", lambda self, number: numbers.add(number) or draw(self, number))
    assert quick(lambda x: x.sum(1) * 1.01, lambda x: x.sum(1), (torch.rand(4, 64),), contract=ON_THE_EXAMPLE).findings
    assert max(numbers) < 8
