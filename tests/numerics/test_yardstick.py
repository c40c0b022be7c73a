"""The `measured` budget. NumPy hides each kernel from the logic test, so that the budget judges alone."""

import pytest
import torch

import fkverify
from fkverify import Contract
from fkverify.numerics.yardstick.spread import Spread
from fkverify.numerics.yardstick.steps import Shaken
from fkverify.records import text


def compared(spoil, reference=torch.tanh, dtype=torch.bfloat16):
    def kernel(x):
        exact = reference(torch.from_numpy(x.double().cpu().numpy()))
        return torch.from_numpy(spoil(exact).float().numpy()).to(x)

    torch.manual_seed(0)
    contract = Contract(keep=["x"], strided=False, empty=False, approximates=1.0)
    return fkverify.compare(kernel, reference, (torch.randn(64, 256).to(dtype),), profile="quick", contract=contract)


def times(factor, where=...):
    def spoil(exact):
        exact[where] *= factor
        return exact

    return spoil


def test_a_correctly_rounded_result_has_pytorchs_error_and_nothing_alarms():
    run = compared(times(1))
    assert run.ok and run.rows[0].relative.times == pytest.approx(1, abs=0.01)
    assert "ULP" not in text.summary(run) and "% of" not in text.summary(run)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (times(1.01), "x PyTorch's error, budget 3.1x"),
        (times(1.02, 5), "PyTorch's error in row [5]"),
        (times(1.02, (slice(None), 200)), "PyTorch's error in column [200]"),
        (times(2, (3, 4)), "at [3, 4]"),
    ],
)
def test_an_error_cannot_hide_in_a_part(spoil, words):
    (found,) = compared(spoil).findings
    assert found.kind == "budget" and words in found.message


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.01), (torch.float32, 2e-6)])
def test_the_error_that_it_says_it_catches_is_caught(dtype, most):
    caught = compared(times(1), torch.square, dtype).rows[0].worth.caught
    assert caught <= most and compared(times(1 + caught), torch.square, dtype).findings
    assert compared(times(1 + caught / 3), torch.square, dtype).ok


def test_a_case_in_which_the_yardstick_has_no_digit_proves_nothing():
    run = compared(times(1), lambda x: (x + 4096) - 4096)
    assert run.exit_code == 2 and "proves little" in run.why_unverified()


@pytest.mark.parametrize(("rows", "error", "is_excused"), [(1, 0.2, True), (1, 0.9, False), (3, 0.2, False)])
def test_a_rare_row_may_jump_as_far_as_a_draws_did(rows, error, is_excused):
    spread = Spread(exact := torch.ones(512, 16, dtype=torch.float64))
    spread.add(times(1.3, -1)(exact * 1.001))
    got, usual = times(1 + error, slice(rows))(exact.clone()), spread.usual(torch.bfloat16)
    raised = spread.with_rare_jumps(usual, got, multiple=3)
    assert bool(((got - exact).abs() <= 3 * raised).all()) == is_excused
    assert torch.equal(raised[rows:], usual[rows:])


def test_an_inverse_transform_spreads_its_roundings_over_small_results():
    signal = torch.zeros(8, 256, dtype=torch.float64).index_fill_(1, torch.tensor([3]), 1e4)
    spectrum, cpu = torch.fft.rfft(signal), torch.device("cpu")
    with Shaken(cpu, torch.float32, torch.float32, draw=1, as_hardware=True):
        drawn = torch.fft.irfft(spectrum)
    roundings = (drawn - signal)[:, 4:].std() / signal.square().mean().sqrt() / 2**-24
    assert 2 < roundings < 3
