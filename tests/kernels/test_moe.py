from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fkverify import ops, targets
from fkverify.checking.judge import Judge
from fkverify.declaring.plain import under
from fkverify.generating.space import Space
from fkverify.hooks import resources
from fkverify.hooks.architecture import ARCHITECTURES
from fkverify.hooks.launches import intercept
from fkverify.kernels import _padding
from fkverify.kernels.moe import MoE, _experts, _routing, _weight_gradient, gate_up, moe
from fkverify.numerics.yardstick.wide import Wide
from fkverify.records import budgets, profiles
from fkverify.running import devices
from fkverify.targets import pytorch


def problem(device, tokens=9, experts=4, hidden=32, inner=24, top_k=2, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = (tokens, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner)
    x, w1, w2 = (torch.randn(shape, device=device, dtype=dtype) / 3 for shape in shapes)
    return x, w1, w2, torch.randint(experts, (tokens, top_k), device=device), torch.rand(tokens, top_k, device=device)


def results(function, arguments, wanted=(0, 1, 2, 4), d_out=None):
    """The output, and the gradients of the arguments at `wanted`."""
    arguments = [each.detach().requires_grad_(at in wanted) for at, each in enumerate(arguments)]
    out = function(*arguments)
    upstream = (arguments[0] if d_out is None else d_out).detach().to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, [arguments[at] for at in wanted], upstream)


def errors(arguments, **options):
    wide = [each.double() if each.is_floating_point() else each for each in arguments]
    pairs = zip(results(moe, arguments, **options), results(pytorch.moe, wide, **options), strict=True)
    return [float((got - exact).norm() / exact.norm()) for got, exact in pairs]


def launches(call, target=ARCHITECTURES["sm_90"].target):
    seen = []
    with intercept(lambda launch: seen.append(launch.specialise(target)), target, everything=True):
        call()
    return seen


@pytest.mark.parametrize("experts", [1, 300])
def test_the_launches_do_not_depend_on_the_experts(experts):
    arguments = problem("cpu", experts=experts)
    assert len(launches(lambda: moe(*arguments))) == 5 and len(launches(lambda: results(moe, arguments))) == 11


def test_a_frozen_input_costs_no_launch_and_changes_no_other_gradient(device):
    arguments = problem(device)
    out, *gradients = results(moe, arguments)
    for at, gradient, count in zip((0, 1, 2, 4), gradients, (9, 8, 8, 7), strict=True):
        assert torch.equal(results(moe, arguments, [at])[1], gradient)
        assert len(launches(partial(results, moe, problem("cpu"), [at]))) == count
    assert torch.equal(moe(*arguments), out)


SHARED_KIB = {"sm_80": 99, "sm_90": 227, "sm_120": 99, "gfx942": 64}  # sm_86 and sm_89 take sm_80's tiles


@pytest.mark.parametrize(
    ("arch", "dtype", "tokens"),
    [
        *(("sm_90", torch.bfloat16, tokens) for tokens in (4, 40, 80, 400, 600)),
        *((arch, torch.bfloat16, tokens) for arch in ("sm_80", "sm_120", "gfx942") for tokens in (4, 600)),
        ("gfx942", torch.float32, 600),  # every GPU has these tiles, and none has less memory
    ],
    ids=str,
)
def test_every_tile_fits_in_shared_memory(arch, dtype, tokens):
    """4 tokens and 600 take each of the backward pass's plans."""
    arguments, target = problem("cpu", tokens, hidden=128, inner=128, dtype=dtype), ARCHITECTURES[arch].target
    kernels = launches(lambda: results(moe, arguments) if tokens in (4, 600) else moe(*arguments), target)
    products = [each for each in kernels if each.kernel.__name__ in ("grouped_gemm_kernel", "weight_gradient_kernel")]
    with intercept(print, target):  # kernels ask Triton's driver which GPU they are for
        assert max(resources.needs(each).shared_bytes for each in products) <= SHARED_KIB[arch] * 1024


def test_the_sort_is_stable(device):
    index = torch.randint(300, (700, 8), device=device)
    routing = _routing.sort(index, 300)
    assert torch.equal(routing.order.long(), index.flatten().argsort(stable=True))
    assert routing.ends.tolist() == [0, *index.flatten().bincount(minlength=300).cumsum(0).tolist()]


def test_a_gradient_has_one_rounding_before_its_last(device):
    """Each is 1.66e-3. Rounding the projections or an expert's d_x too would give 2.9e-3 or more."""
    *rounded, d_top_k_weights = errors(problem(device, 64, hidden=64, inner=64))
    assert max(rounded) < 2.6e-3 and d_top_k_weights < 1e-6


def test_a_nan_stays_with_its_token_and_expert(device):
    """With Hopper's large tiles, whose last block of an expert's rows must not reach into the next expert's."""
    x, w1, w2, _, weights = problem(device, 80, 2, 128, 128, 1)
    index, d_out = (torch.arange(80, device=device) >= 40).long()[:, None], x.clone()
    x[40], d_out[40] = torch.nan, torch.nan
    _, d_x, d_w1, d_w2, d_weights = results(moe, (x, w1, w2, index, weights), d_out=d_out)
    assert d_w1[0].isfinite().all() and d_w2[0].isfinite().all() and d_w1[1].isnan().all() and d_w2[1].isnan().all()
    assert d_x.isnan().any(1).nonzero().tolist() == d_weights[:, 0].isnan().nonzero().tolist() == [[40]]


def test_a_program_with_several_tiles_of_a_weights_gradient_gives_the_same_bits(device, monkeypatch):
    arguments = problem(device, 140, 2, 136, 128, 1)  # two tiles an expert, and two steps to a sum
    alone = results(moe, arguments, (1, 2))
    monkeypatch.setattr(_weight_gradient, "_FEWEST_PROGRAMS", 0.001)
    assert all(map(torch.equal, results(moe, arguments, (1, 2)), alone))


def test_ranges_of_columns_give_the_same_bits(device, monkeypatch):
    arguments = problem(device, hidden=136)
    whole = results(moe, arguments)
    monkeypatch.setattr(_experts, "_MOST_BYTES_BY_PAIR", 1)
    assert all(map(torch.equal, results(moe, arguments), whole))
    assert len(launches(lambda: moe(*problem("cpu", hidden=136)))) == 5 + 2 * 2


@pytest.mark.parametrize(("tokens", "aligned"), [(4, False), (200, True)])
def test_odd_sizes_are_copied_for_many_tokens_only(tokens, aligned):
    kernels = launches(lambda: moe(*problem("cpu", tokens, hidden=31, inner=7)))
    assert [each.arguments["TILE"].value.aligned for each in kernels if "TILE" in each.arguments] == [aligned] * 2


@pytest.mark.parametrize("columns", [70, 1031], ids=["squares", "strips"])
def test_padding_adds_zeros_and_is_undone(device, columns):
    weight = torch.randn(2, 2, 9, columns, device=device, dtype=torch.bfloat16)
    for source in (weight, weight.mT.contiguous().mT):
        padded = _padding.weight(source)
        assert torch.equal(padded, F.pad(weight, (0, -columns % 8, 0, 7)))
        assert torch.equal(_padding.undone(padded, weight.shape), weight)


def test_leading_dimensions_and_edits_of_the_result(device):
    x, w1, w2, index, weights = arguments = problem(device, 18)
    batched = x.view(2, 9, -1), w1, w2, index.view(2, 9, -1), weights.view(2, 9, -1)
    got = results(lambda *inputs: moe(*inputs).mul_(1), batched)
    assert all(torch.equal(a.flatten(), b.flatten()) for a, b in zip(got, results(moe, arguments), strict=True))
    d_out, halves = x[:, :24], w1[0].chunk(2)
    got = results(lambda *inputs: gate_up(*inputs).mul_(1), (batched[0], *halves), (0, 1, 2), d_out.view(2, 9, -1))
    wanted = results(gate_up, (x, *halves), (0, 1, 2), d_out)
    assert all(torch.equal(a.flatten(), b.flatten()) for a, b in zip(got, wanted, strict=True))


def test_a_second_derivative_is_an_error(device):
    x, *others = problem(device)
    (d_x,) = torch.autograd.grad(moe(x.requires_grad_(), *others).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"moe_backward.*no autograd formula"):
        d_x.sum().backward()


def judged(target, name="gate_up", **pins):
    op = ops.load(name)
    space = Space(op, (), "bf16", profiles.load("quick"), 0)
    return Judge(op, targets.load(op, target), budgets.load("strict"), devices.load("cpu"))(
        space.case(space.usual(pins))
    )


def test_strict_fails_gradients_from_projections_kept_in_fp8():
    def rounding_what_it_keeps(x, w_gate, w_up):
        gate, up = (x.float() @ weight.float().T for weight in (w_gate, w_up))
        exact = F.silu(gate) * up
        gate, up = (each + (each.to(torch.float8_e5m2).float() - each).detach() for each in (gate, up))
        kept = F.silu(gate) * up
        return (kept + (exact - kept).detach()).to(x.dtype)

    assert {problem.output for problem in judged(rounding_what_it_keeps).problems} == {"d_x", "d_w_gate", "d_w_up"}


def widened(x, w_gate, w_up):
    return pytorch.gate_up(x.float(), w_gate.float(), w_up.float()).to(x.dtype)


def refusing(x, w_gate, w_up):
    if x.requires_grad:
        raise NotImplementedError
    return widened(x, w_gate, w_up)


@torch.library.custom_op("test_moe::without_autograd", mutates_args=())
def without_autograd(x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor) -> torch.Tensor:
    return widened(x, w_gate, w_up)


@pytest.mark.parametrize(
    "target",
    [
        lambda x, w_gate, w_up: widened(x, w_gate, w_up).detach(),
        lambda x, w_gate, w_up: widened(x.detach(), w_gate, w_up),
        lambda x, w_gate, w_up: without_autograd(x, w_gate, w_up),
        refusing,
    ],
)
def test_a_target_for_inference_is_judged_on_its_output(target):
    outcome = judged(target)
    assert not outcome.problems and outcome.without_backward == ["out"] and outcome.rows[0].output == "out"


def test_a_backward_pass_that_crashes_is_still_a_finding():
    def crashing(x, w_gate, w_up):
        out = widened(x, w_gate, w_up)
        out.register_hook(lambda gradient: gradient.view(-1, 1000))
        return out

    assert [problem.kind for problem in judged(crashing).problems] == ["crash"]


def test_no_tokens_need_no_graph():
    outcome = judged(pytorch.moe, "moe", tokens=0)
    assert not outcome.problems and not outcome.without_backward


def test_a_token_gets_the_same_bits_beside_others(device):
    x, w1, w2, index, weights = problem(device, 18)
    whole = moe(x.view(2, 9, -1), w1, w2, index.view(2, 9, -1), weights.view(2, 9, -1))
    assert torch.equal(whole[1], moe(x[9:], w1, w2, index[9:].int(), weights[9:]))


@pytest.mark.parametrize("value", [-1, 4, 2**32])
def test_an_index_out_of_range_is_an_error(emulated, value):
    arguments = problem("cpu")
    arguments[3][5, 1] = value
    with pytest.raises(IndexError, match=r"top_k_index\[5, 1\] is .* out of range for 4 experts"):
        moe(*arguments)
    with pytest.raises(RuntimeError, match="an index in top_k_index is out of range"):  # all that a GPU has
        _routing.sort(arguments[3], 4)


@pytest.mark.parametrize(
    ("which", "change", "words"),
    [
        (
            1,
            lambda w: w[:, 1:],
            r"gate_up_proj must have shape \[experts, 2 \* intermediate, hidden\], here \[4, 48, 32\]",
        ),
        (2, lambda w: w.mT, "down_proj must have shape"),
        (2, lambda w: w.float(), "down_proj has dtype"),
        (3, lambda i: i[1:], "top_k_index must have shape"),
        (3, lambda i: i.float(), "top_k_index has dtype"),
        (4, lambda w: w[:, :1], "top_k_weights must have shape"),
    ],
)
def test_bad_arguments(device, which, change, words):
    arguments = list(problem(device))
    arguments[which] = change(arguments[which])
    with pytest.raises((TypeError, ValueError), match=words):
        moe(*arguments)


def block_and_module(name, device):
    transformers = pytest.importorskip("transformers")
    sizes, top_k = {"hidden_size": 32, "num_experts_per_tok": 2}, 2
    if name == "Mixtral":
        config, options = transformers.MixtralConfig(intermediate_size=24, num_local_experts=6, **sizes), {}
        block = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config)
    elif name == "Qwen3":
        config, options = (
            transformers.Qwen3MoeConfig(moe_intermediate_size=24, num_experts=6, norm_topk_prob=True, **sizes),
            {},
        )
        block = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)
    else:
        config = transformers.Qwen2MoeConfig(
            moe_intermediate_size=24, num_experts=6, shared_expert_intermediate_size=40, **sizes
        )
        block = transformers.models.qwen2_moe.modeling_qwen2_moe.Qwen2MoeSparseMoeBlock(config)
        options = {"renormalize": False, "shared_intermediate_size": 40}
    torch.manual_seed(0)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return block.to(device).eval(), MoE(32, 24, 6, top_k, device=device, **options)


@pytest.mark.parametrize("name", ["Mixtral", "Qwen2", "Qwen3"])
def test_the_module_is_the_transformers_block(device, name):
    block, module = block_and_module(name, device)
    module.load_state_dict(block.state_dict())
    x = torch.randn(2, 11, 32, device=device)
    torch.testing.assert_close(module(x), block(x), rtol=1e-5, atol=1e-5)
    for each in (module.requires_grad_(), block):
        each(x).square().sum().backward()
    ours, theirs = ({name: weight.grad for name, weight in each.named_parameters()} for each in (module, block))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("names", [("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj")])
def test_it_loads_experts_one_by_one(names):
    source, module = MoE(8, 4, 3, 2), MoE(8, 4, 3, 2)
    state = {"gate.weight": source.gate.weight}
    for expert, (both, down) in enumerate(zip(source.experts.gate_up_proj, source.experts.down_proj, strict=True)):
        state |= {
            f"experts.{expert}.{name}.weight": each for name, each in zip(names, (*both.chunk(2), down), strict=True)
        }
    module.load_state_dict(state)
    assert all(map(torch.equal, module.parameters(), source.parameters()))


def test_the_module_compiles_to_one_graph(device):
    module, x = MoE(32, 24, 6, 2, device=device, dtype=torch.bfloat16), torch.randn(20, 32, device=device).bfloat16()
    assert torch.equal(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "hidden", "inner"), [(12, 136, 72), (700, 264, 136), (5000, 391, 263)])
def test_both_passes_at_ragged_sizes(monkeypatch, tokens, hidden, inner):
    """Small enough for compute-sanitizer. The last has more tiles than an H100 has multiprocessors."""
    monkeypatch.setattr(_weight_gradient, "_FEWEST_PROGRAMS", 0.001)
    x, w1, _, index, _ = arguments = problem("cuda", tokens, 8, hidden, inner)
    index.clamp_(min=1)
    assert max(errors(arguments)) < 2.6e-3
    dense, d_out = (x, *w1[0].chunk(2)), x[:, :inner]
    exact = results(pytorch.gate_up, [each.double() for each in dense], (0, 1, 2), d_out)
    for got, wanted in zip(results(gate_up, dense, (0, 1, 2), d_out), exact, strict=True):
        assert (got - wanted).norm() < 2.6e-3 * wanted.norm()


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_routing():
    module, graph = MoE(64, 48, 6, 2, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    module(x := torch.randn(200, 64, device="cuda", dtype=torch.bfloat16))
    with torch.cuda.graph(graph):
        captured = module(x)
    x.normal_()
    graph.replay()
    assert torch.equal(captured, module(x))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 20, 40, 300])
def test_weights_past_2_31_elements_with_every_tile(tokens):
    x, w1, w2, index, weights = problem("cuda", tokens * 1025, 1, 2048, 1024, 1)
    big = [each.new_empty(1025, *each.shape[1:]) for each in (w1, w2)]
    big[0][-1], big[1][-1] = w1[0], w2[0]
    got, wanted = (
        moe(x, *big, index + 1024, weights)[-64:],
        pytorch.moe(x[-64:].double(), w1.double(), w2.double(), index[-64:], weights[-64:]),
    )
    assert (got - wanted).norm() < 2**-8 * wanted.norm()


@pytest.mark.gpu
def test_a_cuda_graph_of_both_passes_follows_the_routing():
    static, graph = problem("cuda", 700, 4, 256, 128), torch.cuda.CUDAGraph()
    results(moe, static)
    with torch.cuda.graph(graph):  # which also fails on any wait for the GPU
        captured = results(moe, static)
    static[3].clamp_(max=1)
    graph.replay()
    assert all(map(torch.equal, captured, results(moe, static))) and not captured[2][2:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 32000])
def test_gradients_of_weights_past_2_31_elements(tokens):
    x, w1, w2, index, weights = small = problem("cuda", tokens, 1, 2048, 1024, 1)
    big = [each.new_empty(1025, *each.shape[1:]) for each in (w1, w2)]
    big[0][-1], big[1][-1] = w1[0], w2[0]
    _, *gradients = results(moe, (x, *big, index + 1024, weights), (1, 2))
    for got, wanted in zip(gradients, results(moe, small, (1, 2))[1:], strict=True):
        assert torch.equal(got[-1], wanted[0]) and not got[:-1].any()


@pytest.mark.gpu
def test_the_yardstick_can_list_the_experts_that_are_used():
    with under(Wide(torch.device("cuda"), torch.bfloat16)):  # which keeps even a copy for the host on the GPU
        assert torch.tensor([3, 1, 3]).unique().tolist() == [1, 3]


def test_a_new_module_learns_and_calls_its_shared_experts_hooks(device):
    module, x = MoE(8, 8, 3, 2, shared_intermediate_size=8, device=device), torch.randn(4, 8, device=device)
    plain = module(x)
    plain.sum().backward()
    assert all(weight.grad is not None for weight in module.parameters())
    module.shared_expert.up_proj.register_forward_hook(lambda module, inputs, output: 0 * output)
    hooked, module.shared_expert = module(x), None
    assert torch.equal(hooked, module(x)) and not torch.equal(hooked, plain)


def test_in_fp32_the_roundings_of_repeated_tokens_do_not_pile_up(device):
    """In one chain of 512 equal terms, the worst of these sums is wrong by over 100 u."""
    x, w1, w2, index, weights = problem(device, tokens=1, experts=1, hidden=8, inner=8, top_k=1, dtype=torch.float32)
    one, many = (
        results(moe, (x.expand(tokens, 8), w1, w2, index.expand(tokens, 1), weights.expand(tokens, 1)), (1, 2))[1:]
        for tokens in (1, 512)
    )
    worst = max((summed / single / 512 - 1).abs().max() for single, summed in zip(one, many, strict=True))
    assert worst < (16 + 32) / 2 * 2**-24
