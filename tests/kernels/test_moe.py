import pytest
import torch

from fkverify.hooks.architecture import ARCHITECTURES
from fkverify.hooks.launches import intercept
from fkverify.kernels.moe import MoE, _routing, gate_up, moe
from fkverify.targets import pytorch


def problem(device, tokens=9, experts=4, hidden=32, inner=24, top_k=2, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = (tokens, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner)
    x, w1, w2 = (torch.randn(shape, device=device, dtype=dtype) / 3 for shape in shapes)
    return x, w1, w2, torch.randint(experts, (tokens, top_k), device=device), torch.rand(tokens, top_k, device=device)


def launches(arguments, target=ARCHITECTURES["sm_90"].target):
    seen = []
    with intercept(lambda launch: seen.append(launch.specialise(target)), target, everything=True):
        moe(*arguments)
    return seen


def test_the_launches_do_not_depend_on_the_experts():
    assert len(launches(problem("cpu", experts=1))) == len(launches(problem("cpu", experts=300))) == 5


@pytest.mark.parametrize(("arch", "kib"), [("sm_80", 99), ("sm_90", 227), ("sm_120", 99), ("gfx942", 64)])
def test_every_tile_fits_in_shared_memory(arch, kib):
    shapes = [
        (4, torch.bfloat16),
        (40, torch.bfloat16),
        (80, torch.bfloat16),
        (400, torch.bfloat16),
        (400, torch.float32),
    ]
    kernels = (
        each
        for tokens, dtype in shapes
        for each in launches(problem("cpu", tokens, dtype=dtype), ARCHITECTURES[arch].target)
    )
    products = {each.key(): each for each in kernels if "gemm" in each.kernel.__name__}
    with intercept(print, ARCHITECTURES[arch].target):  # kernels ask Triton's driver which GPU they are for
        assert max(each.compile().metadata.shared for each in products.values()) <= kib * 1024


def test_the_sort_is_stable(device):
    index = torch.randint(300, (700, 8), device=device)
    assert torch.equal(_routing.sort(index, 300, 16).order.long(), index.flatten().argsort(stable=True))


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
        _routing.sort(arguments[3], 4, 16)


@pytest.mark.parametrize("which", [0, 1, 2, 4])
def test_asking_for_a_gradient_is_an_error(device, which):
    arguments = problem(device)
    arguments[which].requires_grad_()
    with pytest.raises(NotImplementedError, match="for inference"):
        moe(*arguments)
    with pytest.raises(NotImplementedError, match="for inference"):
        gate_up(arguments[0], *arguments[1][0].requires_grad_().chunk(2))
    with torch.no_grad():
        assert moe(*arguments).isfinite().all()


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
    with torch.no_grad():
        torch.testing.assert_close(module(x), block(x), rtol=1e-5, atol=1e-5)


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
