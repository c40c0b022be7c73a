"""Whatever PyTorch runs in float64 is a reference: its own narrow form passes, and a wrong one fails."""

import pytest
import torch
import torch.nn.functional as F

from fkverify import CannotVerify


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
