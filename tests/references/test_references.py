"""Each float64 reference against its mpmath twin, to 2**-20 of the tightest budget."""

import math

import mpmath
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fkverify.references import (
    cross_entropy,
    gated_mlp,
    linear_cross_entropy,
    model,
    moe,
    moe_gradients,
    rms_norm,
    rms_norm_rope,
    rope,
    route,
    router_logits,
    swiglu,
)

seeded = settings(derandomize=True, deadline=None, max_examples=120)
anything = st.floats(width=32, allow_nan=False, allow_infinity=False)
ordinary = st.floats(-100, 100, width=32)


def assert_close(pieces, twin, waived_scale=0):
    compared = set()
    for name, _, exact in pieces:
        compared.add(name)
        right = twin[name] if isinstance(twin[name], list) else [twin[name]]
        for value, scale, true in zip(
            exact.value.flatten().tolist(), exact.scale.flatten().tolist(), right, strict=True
        ):
            slack = waived_scale if math.isinf(scale) else scale
            assert abs(value - true) <= 2**-44 * (8 * abs(true) + slack) + 2**-170, (name, value, mpmath.nstr(true, 17))
    assert compared == set(twin)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@seeded
@given(ordinary | anything, anything, st.sampled_from([1.0, -1.3, 37.1]), st.sampled_from([1.0, 0.01]), anything)
@example(-120.0, 1e30, 1.0, 1.0, 1.0)
@example(-1.2784645557403564, 1.0, 1.0, 1.0, 1.0)  # the fp32 value nearest to the root of silu'
def test_swiglu(gate, up, a, d, d_out):
    pieces = swiglu.evaluate(
        tensor(gate), tensor(up), a, d, d_out=tensor(d_out), arithmetic=model.Arithmetic("compensated")
    )
    assert_close(pieces, swiglu.twin(gate, up, a, d, d_out))


@st.composite
def problems(draw):
    rows, classes = draw(st.integers(1, 3)), draw(st.integers(1, 4))
    values, offset = draw(st.sampled_from([ordinary, anything])), draw(st.sampled_from([0, 0, 1e8]))
    return {
        "logits": [[draw(values) + offset for _ in range(classes)] for _ in range(rows)],
        "target": [draw(st.sampled_from([*range(classes), -100])) for _ in range(rows)],
        "weight": draw(st.none() | st.lists(st.floats(0.125, 4), min_size=classes, max_size=classes)),
        "reduction": draw(st.sampled_from(["mean", "sum", "none"])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.1, 1.0])),
        "softcap": draw(st.sampled_from([None, 1.0, 30.0])),
        "lse_square_scale": draw(st.sampled_from([0.0, 1e-4])),
    }


@seeded
@given(problems(), st.sampled_from([1.0, -32768.0]))
@example({"logits": [[40.0, 0.0]], "target": [0]}, 1.0)  # float64 F.cross_entropy gives 0
@example({"logits": [[-math.inf, 0.0, 0.0]], "target": [2]}, 1.0)
def test_cross_entropy(problem, upstream):
    tensors = {name: tensor(problem[name]) for name in ("logits", "target", "weight") if problem.get(name)}
    pieces = cross_entropy.evaluate(
        **problem | tensors, d_loss=tensor(upstream), arithmetic=model.Arithmetic("compensated")
    )
    assert_close(pieces, cross_entropy.twin(**problem, d_loss=[upstream]))


def test_a_wrong_reference_fails_the_comparison():
    wrong = torch.nn.functional.cross_entropy(tensor([[30.0, 0.0]]), torch.tensor([0]))
    with pytest.raises(AssertionError, match="loss"):
        assert_close([("loss", (), model.Exact(wrong, 0 * wrong))], cross_entropy.twin([[30.0, 0.0]], [0]))


def test_cross_entropy_means_what_torch_means():
    logits, target, weight = (
        torch.randn(9, 5).double(),
        torch.tensor([0, 1, 2, 3, 4, 1, 1, 0, 2]),
        torch.rand(5).double(),
    )
    options = {"ignore_index": 1, "label_smoothing": 0.3}
    (loss,) = cross_entropy.evaluate(logits, target, weight, **options)
    torch.testing.assert_close(loss.exact.value, torch.nn.functional.cross_entropy(logits, target, weight, **options))


@pytest.mark.parametrize("shape", [(), (0, 5), (300_000,), (3, 200_000), (2, 3, 70_000)])
def test_chunks_cover_each_element_once(shape):
    seen = torch.zeros(shape)
    for where in model.chunks(shape, seen.device):
        seen[where] += 1
        assert seen[where].numel() <= 1 << 17
    assert seen.eq(1).all()


def test_the_default_options_add_nothing_to_our_ulp_limit():
    ours, one = model.Arithmetic("compensated"), torch.ones(())
    logits, gate = 3 * torch.randn(4, 1000), torch.linspace(-100, 100, 1001)
    pieces = [*cross_entropy.evaluate(logits, torch.arange(4), d_loss=one, arithmetic=ours)]
    pieces += swiglu.evaluate(gate[(gate < -2) | (gate > -0.5)], one, d_out=None, arithmetic=ours)
    assert all(not piece.exact.scale.any() for piece in pieces)


def matrix(rows, columns, values):
    return st.lists(st.lists(values, min_size=columns, max_size=columns), min_size=rows, max_size=rows)


@st.composite
def matrices(draw, *shapes):
    """Each shape is two letters, and a letter is one size."""
    sizes = {letter: draw(st.integers(1, 3)) for letter in sorted(set("".join(shapes)))}
    values = draw(st.sampled_from([ordinary, anything, st.floats(-2, 2, width=32)]))
    return [draw(matrix(sizes[rows], sizes[columns], values)) for rows, columns in shapes]


@seeded
@given(matrices("th", "eh", "te"))
def test_router_logits(operands):
    hidden, weight, d_logits = map(tensor, operands)
    assert_close(router_logits.evaluate(hidden, weight, d_logits=d_logits), router_logits.twin(*operands))


@seeded
@given(
    st.lists(ordinary | anything, min_size=3, max_size=3),
    st.sampled_from(["softmax", "sigmoid"]),
    st.booleans(),
    matrix(1, 2, ordinary),
)
def test_route(logits, scoring, renormalize, d_weights):
    indices = tensor([logits]).argsort(dim=1, descending=True, stable=True)[:, :2]
    options = {"indices": indices, "d_weights": tensor(d_weights), "arithmetic": model.Arithmetic("compensated")}
    pieces = route.evaluate(tensor([logits]), 2, scoring, renormalize, **options)
    assert_close(pieces, route.twin(logits, indices[0].tolist(), scoring, renormalize, d_weights[0]))


@seeded
@given(matrices("th", "ih", "ih", "hi", "tk"))
def test_gate_up_and_moe(operands):
    x, gate, up, down, weights = operands
    assert_close(moe.gate_up(*map(tensor, (x, gate, up))), moe.gate_up_twin(x, gate, up))
    index = [[(token + k) % 2 for k in range(len(row))] for token, row in enumerate(weights)]
    experts = [gate + up, up + gate], [down, down[::-1]]
    pieces = moe.moe(tensor(x).float(), *map(tensor, experts), torch.tensor(index), tensor(weights))
    assert_close(pieces, moe.moe_twin(x, *experts, index, weights))


@settings(seeded, max_examples=10)  # mpmath takes two forward passes for each number
@given(matrices("th", "ih", "ih", "hi", "tk", "ti", "th"))
@example([[[(-1.5) ** (at % 3 + 1 - row) + column for column in range(2)] for row in range(2)] for at in range(7)])
def test_the_gradients_of_gate_up_and_moe(operands):
    x, gate, up, down, weights, d_activations, d_out = operands
    pieces = moe_gradients.gate_up(*(tensor(each).float() for each in (x, gate, up, d_activations)))
    assert_close(pieces, moe_gradients.gate_up_twin(x, gate, up, d_activations))
    index = [[(token + k) % 2 * 2 for k in range(len(row))] for token, row in enumerate(weights)]  # expert 1 is empty
    experts = [gate + up, gate + gate, up + gate], [down, down, down[::-1]]
    pieces = moe_gradients.moe(
        tensor(x).float(), *map(tensor, experts), torch.tensor(index), tensor(weights), tensor(d_out)
    )
    assert_close(pieces, moe_gradients.moe_twin(x, *experts, index, weights, d_out))


few = settings(seeded, max_examples=10)


def floats(*values):
    return [tensor(each).float() for each in values]


@few
@given(matrices("th", "ih", "ih", "hi", "th"))
def test_gated_mlp(operands):
    *inputs, d_out = floats(*operands)
    assert_close(gated_mlp.evaluate(*inputs, d_out=d_out), gated_mlp.twin(*operands))


@settings(seeded, max_examples=30)
@given(problems(), st.data())
def test_linear_cross_entropy(problem, data):
    (rows, classes), small = tensor(problem.pop("logits")).shape, st.floats(-4, 4, width=32)
    x, weight, (bias,) = (data.draw(matrix(*shape, small)) for shape in ((rows, 2), (classes, 2), (1, classes)))
    tensors = {name: tensor(problem[name]) for name in ("target", "weight") if problem.get(name)}
    pieces = linear_cross_entropy.evaluate(
        *floats(x, weight), linear_bias=tensor(bias), **problem | tensors, d_loss=tensor(3)
    )
    assert_close(pieces, linear_cross_entropy.twin(x, weight, linear_bias=bias, **problem, d_loss=[3.0]))


@few
@given(matrices("th", "th", "th", "th", "th"), st.sampled_from([1e-6, 0.3]))
def test_rms_norm(operands, eps):
    x, (weight, *_), residual, d_out, d_total = operands
    upstream = {"d_out": tensor(d_out), "d_total": tensor(d_total)}
    pieces = rms_norm.evaluate(*floats(x, weight), eps, *floats(residual), **upstream)
    # Where fp32 would overflow there is no scale, and d_h still cancels in float64. Its terms are at most r * |g|.
    r = ((tensor(x) + tensor(residual)).square().mean(1) + eps).rsqrt()
    terms = r * (tensor(d_out) * tensor(weight)).norm(dim=1)
    assert_close(pieces, rms_norm.twin(x, weight, eps, residual, d_out, d_total), waived_scale=terms.max().item())


@few
@given(st.tuples(*[matrix(2, 4, ordinary | anything)] * 4))
def test_rope(operands):
    q, cos, sin, d_out = (each[None] for each in floats(*operands))
    upstream = dict.fromkeys(("q_out", "k_out"), d_out[None])
    pieces = rope.evaluate(q[None], q[None], cos, sin, upstream=upstream, arithmetic=model.Arithmetic("compensated"))
    assert_close([piece for piece in pieces if "q" in piece.output], rope.twin(*operands))


@few
@given(st.tuples(*[matrix(2, 4, ordinary)] * 5), st.sampled_from([1e-6, 0.3]))
def test_rms_norm_rope(operands, eps):
    q, cos, sin, d_out, weights = (each[None] for each in floats(*operands))
    upstream, weight = dict.fromkeys(("q_out", "k_out"), d_out[None]), weights[0, 0]
    pieces = rms_norm_rope.evaluate(q[None], q[None], cos, sin, weight, weight, eps, upstream=upstream)
    twin = rms_norm_rope.twin(*operands[:3], operands[4][0], eps, operands[3])
    assert_close([piece for piece in pieces if "q" in piece.output], twin)
