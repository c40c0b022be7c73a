"""With roundings off a right target meets float64, and what cannot be followed is named."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from fkverify import ops, targets
from fkverify.checking.accuracy import reference_call
from fkverify.emulation.unrounded import BY_BITS, roundings_off
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.records import profiles
from fkverify.running import devices
from fkverify.running.execution import execute

pytestmark = pytest.mark.usefixtures("emulated")
N = 32
FP8 = torch.float8_e4m3fn


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def error(got, exact):
    return float((got - exact).norm() / exact.norm())


def unrounded(function, *args, keeps=frozenset()):
    with roundings_off(keeps) as off:
        out = function(*args)
    return off.value(out), off.unfollowed


@triton.jit
def mapping_kernel(x, out, FUNCTION: tl.constexpr):
    at = tl.arange(0, 32)
    tl.store(out + at, FUNCTION(tl.load(x + at)))


def mapped(function):
    def launch(x):
        out = torch.empty_like(x)
        mapping_kernel[(1,)](x, out, function)
        return out

    return launch


@triton.jit
def third(x):
    return x.to(tl.float32) / 3


@triton.jit
def by_magic(x):
    return (third(x) * 16 + 12582912.0) - 12582912.0


@triton.jit
def counted_in_bits(x):
    return ((x.to(tl.float32) + 12582912.0).to(tl.int32, bitcast=True) + 70).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def four_bits_kept(x):
    return (third(x).to(tl.int32, bitcast=True) & -1048576).to(tl.float32, bitcast=True)


@triton.jit
def by_integer(x):
    return (third(x) * 16).to(tl.int32).to(tl.float32)


@triton.jit
def through_fp8(x):
    return third(x).to(tl.float8e4nv).to(tl.float32)


@triton.jit
def abs_by_bits(x):
    return (third(x).to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def rounded_by_bits(x):
    return (third(x).to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def narrow_bits(x):
    return (third(x).to(tl.bfloat16).to(tl.int16, bitcast=True) & 0x7FFF).to(tl.bfloat16, bitcast=True)


@triton.jit
def narrow_constant(x):
    return x * 0.1


@triton.jit
def adding_kernel(x, total):
    at = tl.arange(0, 32)
    tl.atomic_add(total + at % 2, tl.load(x + tl.program_id(0) * 32 + at))


@pytest.mark.parametrize(
    ("name", "target"),
    [("swiglu", "triton"), ("cross_entropy", "triton"), ("router_logits", "triton"), ("gate_up", "torch")],
)
def test_results_and_gradients_in_bf16_meet_the_reference(name, target):
    op = ops.load(name)
    kernel = targets.load(op, target)
    space = Space(op, kernel.options, "bf16", profiles.load("quick"), 0)
    case = space.case(space.usual(None, None))
    values = materialise(op, case)
    with roundings_off() as off:
        results = execute(op, kernel, case, values, devices.load("cpu"), 0xFF).results
    pieces = list(op.meaning.reference(reference_call(op, case, values, "fp32", True, results)))
    assert not off.unfollowed and {piece.output for piece in pieces} == set(results) and len(results) > 1
    for piece in pieces:
        assert error(off.value(results[piece.output])[piece.where], piece.exact.value) < 1e-7


def test_values_pass_through_launches_views_and_torch_ops_in_their_own_dtypes():
    def target(x):
        y = mapped(third)(x)
        y[::2] *= 0.1
        y = mapped(third)(torch.cat([y[16:], y[:16]]).float().to(x.dtype))
        assert y.dtype == x.dtype
        return y.view(4, 8).T + torch.full((4,), 0.1, dtype=x.dtype) * y.sum().item()

    x = randn(N)
    y = x.double() / 3
    y[::2] *= 0.1
    y = y.roll(16) / 3
    got, unfollowed = unrounded(target, x)
    assert error(got, y.view(4, 8).T + 0.1 * y.sum()) < 1e-14 and not unfollowed


def test_atomics_add_unrounded():
    def target(x):
        total = torch.zeros(2, dtype=x.dtype)
        adding_kernel[(3,)](x / 3, total)
        return total

    x = randn(3 * N, dtype=torch.float16)
    assert error(unrounded(target, x)[0], x.double().view(-1, 2).sum(0) / 3) < 1e-14


def test_a_choice_is_made_on_the_unrounded_values():
    x = torch.tensor([1.0, 1.0], dtype=torch.bfloat16)
    assert unrounded(lambda x: (x + torch.arange(2) * 1e-4).to(x.dtype).argmax(), x)[0] == 1


@pytest.mark.parametrize(("function", "to_whole"), [(by_magic, torch.round), (by_integer, torch.trunc)])
def test_roundings_to_integers_stay(function, to_whole):
    x = randn(N)
    assert torch.equal(unrounded(mapped(function), x)[0], to_whole(x.double() / 3 * 16))


@pytest.mark.parametrize("target", [mapped(through_fp8), lambda x: (x / 3).to(FP8).to(x.dtype)])
def test_a_cast_to_fp8_stays_only_if_it_is_named(target):
    x = randn(N)
    assert error(unrounded(target, x)[0], x.double() / 3) < 1e-14
    assert torch.equal(unrounded(target, x, keeps={"float8_e4m3fn"})[0], (x.double() / 3).to(FP8).double())


def test_the_bits_of_an_fp32_value_are_followed():
    got, unfollowed = unrounded(mapped(abs_by_bits), x := randn(N))
    assert torch.equal(got, (x.double() / 3).abs()) and not unfollowed


@triton.jit
def to_nearest_by_bits(x):
    bits = third(x).to(tl.uint32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def split_in_two_by_bits(x):
    whole, other = third(x).to(tl.int32, bitcast=True), (x * 5.0).to(tl.float32).to(tl.int32, bitcast=True)
    high = (whole & -8192).to(tl.float32, bitcast=True)
    return tl.where(other == 1, 0.0, high)


@triton.jit
def upper_half_of_the_bits(x):
    return (third(x).to(tl.int32, bitcast=True) >> 16).to(tl.int16)


def stored_as_integers(x, out=None):
    out = torch.empty(N, dtype=torch.int16) if out is None else out.view(torch.int16)
    mapping_kernel[(1,)](x, out, upper_half_of_the_bits)
    return out.view(x.dtype)


def masked_in_place(x):
    (y := x.float() / 3).view(torch.int32).bitwise_and_(-8192)
    return y


@pytest.mark.parametrize(
    "target",
    [
        mapped(rounded_by_bits),
        mapped(to_nearest_by_bits),
        mapped(split_in_two_by_bits),
        stored_as_integers,
        lambda x: stored_as_integers(x, torch.empty_like(x)),
        lambda x: ((x.float() / 3).view(torch.int32) & -8192).view(torch.float32),
        masked_in_place,
    ],
)
def test_a_rounding_by_bits_is_off_too_unless_it_is_kept(target):
    got, unfollowed = unrounded(target, x := randn(N))
    assert error(got, x.double() / 3) < 1e-14 and not unfollowed
    assert error(unrounded(target, x, keeps={BY_BITS})[0], x.double() / 3) > 1e-5


@triton.jit
def next_bf16(x):
    return (x.to(tl.int16, bitcast=True) + 1).to(tl.bfloat16, bitcast=True)


def test_a_step_to_the_next_float_is_no_rounding():
    x = randn(N).abs()
    assert torch.equal(unrounded(mapped(next_bf16), x)[0], (x.view(torch.int16) + 1).view(x.dtype).double())


@triton.jit
def through_a_table(table):
    at = tl.arange(0, 32)
    source, out = tl.load(table).to(tl.pointer_type(tl.bfloat16)), tl.load(table + 1).to(tl.pointer_type(tl.bfloat16))
    tl.store(out + at, third(tl.load(source + at)))


def test_values_pass_through_a_table_of_pointers():
    def target(x):
        y, out = x / 7, torch.empty(2, N, dtype=x.dtype)[1]
        through_a_table[(1,)](torch.tensor([y.data_ptr(), out.data_ptr()]))
        return out

    got, unfollowed = unrounded(target, x := randn(N))
    assert error(got, x.double() / 21) < 1e-14 and not unfollowed


def with_running_statistics(norm):
    def function(x):
        mean, variance = torch.zeros_like(x[0, :, 0]), torch.ones_like(x[0, :, 0])
        return norm(x, mean, variance) + (mean * variance)[:, None]

    return function


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, (5,), x[0, 0], x[1, 1]),
        lambda x: F.rms_norm(x, (5,), x[0, 0], 1e-6),
        lambda x: F.group_norm(x, 2, x[0, :, 0]),
        lambda x: F.batch_norm(x, x[0, :, 0].detach(), x[1, :, 0].detach().abs(), x[2, :, 0]),
        with_running_statistics(lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True)),
        with_running_statistics(lambda x, mean, variance: F.instance_norm(x, mean, variance)),
    ],
)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_values_pass_through_torchs_own_norms(norm, needs_gradient):
    def target(x):
        out = norm((x := x.clone().requires_grad_(needs_gradient)) / 3)
        return out + torch.autograd.grad(out, x, out.detach().sin())[0] if needs_gradient else out

    got, unfollowed = unrounded(target, x := randn(3, 4, 5))
    assert error(got, target(x.double()).detach()) < 1e-12 and not unfollowed


def test_counting_in_the_bits_of_a_shifted_integer_is_no_rounding():
    got, unfollowed = unrounded(mapped(counted_in_bits), x := randn(N))
    assert torch.equal(got, x.double().round() + 70) and not unfollowed


def written_by_foreign_code(x):
    y, out = x / 3, torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), y.data_ptr(), y.nbytes)
    return out


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (mapped(four_bits_kept), "rounding by operations on bits"),
        (mapped(narrow_bits), "bf16 cannot hold"),
        (mapped(narrow_constant), "bf16 constant 0.100098"),
        (lambda x: x * torch.tensor(0.1, dtype=x.dtype), "bf16 constant 0.100098"),
        (lambda x: torch.from_numpy(x.half().numpy() / 3), "through `numpy`"),
        (lambda x: (x / 3).view(torch.int16).clone().view(x.dtype), "read from memory as integers"),
        (lambda x: torch.fft.fft(x.float()).real, "another kind"),
        (written_by_foreign_code, "neither a kernel nor a torch op"),
    ],
)
def test_what_cannot_be_followed_is_named(target, reason):
    assert reason in " ".join(unrounded(target, randn(N))[1])


def test_compiled_code_is_followed_and_is_compiled_once():
    graphs = []

    def with_a_mistake(graph, _):
        graphs.append(graph)
        return lambda x: (x / 5,)

    compiled, x = torch.compile(lambda x: x / 3, backend=with_a_mistake), randn(N)
    compiled(x)
    got, unfollowed = unrounded(compiled, x)
    assert error(got, x.double() / 5) < 1e-14 and not unfollowed and len(graphs) == 1


def test_random_numbers_are_drawn_once():
    def target(x):
        torch.manual_seed(1)
        return torch.nn.functional.dropout(x, 0.25)

    got, unfollowed = unrounded(target, x := randn(N))
    assert error(got, (target(x) != 0) * x.double() / 0.75) < 1e-14 and not unfollowed
