"""`patch`, on tiny models. In fp32 a patched model is the original to a few roundings."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from fkverify.kernels.transformers import _replacements, patch  # noqa: E402

SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 50,
}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
DENSE, SPARSE = {"swiglu", "cross_entropy"}, {"router_logits and route", "moe", "cross_entropy"}
FAMILIES = {
    "Llama": ({}, DENSE),
    "Qwen2": ({}, DENSE),
    "Qwen3": ({}, DENSE),
    "Mixtral": ({"num_local_experts": 4, "output_router_logits": True}, SPARSE),
    "Qwen2Moe": ({**QWEN_MOE, "shared_expert_intermediate_size": 24}, DENSE | SPARSE),
    "Qwen3Moe": ({**QWEN_MOE, "norm_topk_prob": True}, SPARSE),
}


@pytest.fixture(autouse=True)
def histc_of_integers(monkeypatch):
    """The library counts tokens so where it sees a GPU, as it does in emulation, and a CPU can count only floats."""
    histc = torch.histc
    monkeypatch.setattr(torch, "histc", lambda values, **options: histc(values.float(), **options).to(values.dtype))


def tiny(family, device="cpu", **changes):
    torch.manual_seed(0)
    options = {**SIZES, "intermediate_size": 24, "initializer_range": 0.2, **FAMILIES.get(family, [{}])[0], **changes}
    config = getattr(transformers, f"{family}Config")(**options)
    return getattr(transformers, f"{family}ForCausalLM")(config).to(device)


def both(family, device, **changes):
    original = tiny(family, device, **changes)
    patch(patched := copy.deepcopy(original))
    return patched, original


def step(model, device, **options):
    tokens = torch.randint(50, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)
    model.zero_grad()
    output = model(tokens, labels=tokens.masked_fill(tokens < 8, -100), **options)
    output.loss.backward()
    results = {name: output[name] for name in ("loss", "logits", "aux_loss", "router_logits") if name in output}
    return results | {name.removeprefix("module."): weight.grad for name, weight in model.named_parameters()}


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_is_the_same_model(device, family, monkeypatch):
    original, called = tiny(family, device), set()
    report = patch(patched := copy.deepcopy(original))
    assert set(report.replaced.values()) == FAMILIES[family][1] and not report.left
    torch.testing.assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=0)
    for name in ("swiglu", "route", "moe", "cross_entropy"):
        kernel = getattr(_replacements, name)
        monkeypatch.setattr(_replacements, name, lambda *a, n=name, k=kernel, **kw: called.add(n) or k(*a, **kw))
    wanted = step(original, device)
    assert not called and ("aux_loss" in wanted) == ("moe" in FAMILIES[family][1])
    assert_same(step(patched, device), wanted)
    assert called == {kernel.split()[-1] for kernel in FAMILIES[family][1]}


def test_generate(device):
    prompt = torch.tensor([[3, 1, 4]], device=device)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    got, wanted = (model.generate(prompt, **options) for model in both("Qwen2Moe", device, output_router_logits=False))
    assert got.tolist() == wanted.tolist() and got.shape == (1, 7)


@pytest.mark.parametrize("count", [40, torch.tensor(40)], ids=["int", "tensor"])
def test_gradient_accumulation(device, count):
    patched, original = both("Llama", device)
    got = step(patched, device, num_items_in_batch=count)
    assert_same(got, step(original, device, num_items_in_batch=count))
    assert got["loss"] < step(patched, device)["loss"] / 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    patched, _ = both("Qwen2Moe", device, output_router_logits=not reentrant)  # the library records none if reentrant
    wanted = step(patched, device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(patched, device), wanted)


def test_autocast_multiplies_in_16_bits_and_routes_in_32(device, monkeypatch):
    (patched, original), seen, moe = both("Qwen2Moe", device), [], _replacements.moe
    monkeypatch.setattr(_replacements, "moe", lambda *tensors: seen.extend(tensors) or moe(*tensors))
    with torch.autocast(device.type, torch.bfloat16):
        got = step(patched, device)
    assert [tensor.dtype for tensor in seen] == [*[torch.bfloat16] * 3, torch.int64, torch.float32]
    assert got["router_logits"][0].dtype == got["model.layers.0.mlp.experts.down_proj"].dtype == torch.float32
    torch.testing.assert_close(got["loss"], step(original, device)["loss"], rtol=0.02, atol=0)


def test_ddp_with_an_expert_that_gets_no_token(device, tmp_path):
    original = tiny("Qwen3Moe", device, num_experts=64)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(original))
        assert "module.loss_function" in patch(wrapped).replaced
        step(wrapped, device)  # DDP raises in the second step if a parameter got no gradient in the first
        assert_same(step(wrapped, device), step(original, device))
    finally:
        torch.distributed.destroy_process_group()


def test_it_compiles_to_one_graph(device):
    patched, _ = both("Qwen2Moe", device, output_router_logits=False)
    block, x = patched.model.layers[0].mlp, torch.randn(2, 9, 32, device=device)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def test_a_copy_uses_its_own_weights(device):
    patched, _ = both("Llama", device)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert all(gradient is not None for gradient in step(other, device).values())
    assert all(weight.grad is None for weight in patched.parameters())


def test_a_data_parallel_replica_uses_its_own_weights(device):
    patched, original = (model.model.layers[0].mlp for model in both("Llama", device))
    replica, x = patched._replicate_for_data_parallel(), torch.randn(3, 32, device=device)
    replica.down_proj = original.down_proj = torch.nn.Linear(24, 32, device=device)
    assert_same(replica(x), original(x))
    assert_same(replica._replicate_for_data_parallel()(x), original(x))


def test_a_model_that_shares_the_config_is_not_changed():
    model = tiny("Qwen3Moe")
    other, tokens = type(model)(model.config), torch.tensor([[3, 1, 4]])
    before = other(tokens).logits
    assert "moe" in patch(model).replaced.values()
    assert torch.equal(other(tokens).logits, before)  # outside emulation, where our kernels would refuse


def test_a_router_that_returns_probabilities_still_does(device, monkeypatch):
    """The auxiliary loss of early releases reads them."""
    kind = type(tiny("Mixtral").model.layers[0].mlp.gate)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args: (forward(*args)[0].softmax(-1), *forward(*args)[1:]))
    assert_same(*(step(model, device) for model in both("Mixtral", device)))


@pytest.mark.parametrize("saved", ["experts", "gate", "mlp", "lm_head", "norm"])
def test_peft(device, saved):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q_proj"], "modules_to_save": [saved], "init_lora_weights": False}
    original = peft.get_peft_model(tiny("Qwen2Moe", device), peft.LoraConfig(**options))
    report = patch(patched := copy.deepcopy(original))
    assert not report.left
    assert_same(step(patched, device), step(original, device))


def test_the_registered_experts_honour_the_librarys_flags(device):
    experts = tiny("Qwen3Moe", device, experts_implementation="fkverify").model.layers[0].mlp.experts
    x, weights = torch.randn(5, 32, device=device), torch.rand(5, 2, device=device)
    index = torch.tensor([[0, 3], [1, 4], [4, 4], [2, 0], [4, 3]], device=device)  # 4 is on another rank
    wanted = experts(x, index % 4, weights * (index < 4))
    experts._is_expert_parallel = experts.is_transposed = True
    for weight in experts.parameters():
        weight.data = weight.data.mT.contiguous()
    assert_same(experts(x, index, weights), wanted)
    experts.has_bias = True
    with pytest.raises(NotImplementedError, match="cannot serve Qwen3MoeExperts: its experts have biases"):
        experts(x, index, weights)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiny("Llama", hidden_act="gelu"), "left model.layers.0.mlp: its activation is GELU"),
        (lambda: tiny("Mixtral", hidden_act="gelu"), "left model.layers.0.mlp.experts: its activation is GELU"),
        (lambda: tiny("Gemma"), "left model.layers.0.mlp: GemmaMLP is not one of"),
        (lambda: tiny("Llama").double(), "left model.layers.0.mlp and 1 more: it is in float64"),
        (lambda: tiny("Llama").model, "left loss_function: LlamaModel is no causal language model"),
    ],
)
def test_it_says_what_it_left_and_why(make, words):
    assert words in str(patch(make()))


def test_it_leaves_what_others_have_replaced_and_can_be_repeated():
    model = tiny("Llama", num_hidden_layers=2)
    model.loss_function = model.model.layers[0].mlp.forward = print
    report = patch(model)
    assert list(report.left) == ["model.layers.0.mlp", "loss_function"] and patch(model) == report
    assert report.replaced == {"model.layers.1.mlp": "swiglu"} and model.loss_function is print
    with pytest.raises(TypeError, match="expected a transformers model"):
        patch(torch.nn.Linear(2, 2))


def test_the_example_learns_as_the_unpatched_model_does(device):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "train_moe.py")
    sizes = {**SIZES, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    original, data = example["new_model"](sizes, device), example["batches"]((20, 2, 16), 50).to(device)
    patch(patched := copy.deepcopy(original))
    exact = example["exact_gradients"](original, data[0])
    assert example["relative_error"](example["gradients"](patched, data[0]), exact) < 0.02
    got, wanted = (example["train"](model, data)[0] for model in (patched, original))
    assert got == pytest.approx(wanted, abs=0.01) and max(got[-3:]) < got[0] - 0.03
