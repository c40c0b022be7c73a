"""`patch`, on tiny models. In fp32 a patched model is the original to a few roundings."""

import copy
import functools
import inspect
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from fkverify.kernels.swiglu import swiglu

transformers = pytest.importorskip("transformers")

from fkverify.kernels.transformers import _attention, _loss, _replacements, patch  # noqa: E402

SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 50,
}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
EVERY = {"rms_norm", "rope", "cross_entropy", "linear_cross_entropy"}
DENSE, SPARSE = EVERY | {"gated_mlp"}, EVERY | {"router_logits and route", "moe"}
NORMED = {"rope", "rms_norm_rope"}  # Qwen3 has the second in place of the first
FAMILIES = {
    "Llama": ({}, DENSE),
    "Qwen2": ({}, DENSE),
    "Qwen3": ({}, DENSE ^ NORMED),
    "Mixtral": ({"num_local_experts": 4, "output_router_logits": True}, SPARSE),
    "Qwen2Moe": ({**QWEN_MOE, "shared_expert_intermediate_size": 24}, DENSE | SPARSE),
    "Qwen3Moe": ({**QWEN_MOE, "norm_topk_prob": True}, SPARSE ^ NORMED),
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


def step(model, device, length=9, **options):
    tokens = torch.randint(50, (2, length), generator=torch.Generator().manual_seed(0)).to(device)
    model.zero_grad()
    output = model(tokens, labels=tokens.masked_fill(tokens < 8, -100), **options)
    output.loss.backward()
    results = {name: output[name] for name in ("loss", "logits", "aux_loss", "router_logits") if name in output}
    return results | {name.removeprefix("module."): weight.grad for name, weight in model.named_parameters()}


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.fixture
def called(monkeypatch):
    """The names of the kernels that patched models call."""
    names = set()
    for home in (_attention, _replacements, _loss):
        for name in {"swiglu", "route", *NORMED, *DENSE, *SPARSE} & vars(home).keys():
            kernel = getattr(home, name)
            monkeypatch.setattr(home, name, lambda *a, n=name, k=kernel, **kw: names.add(n) or k(*a, **kw))
    return names


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_is_the_same_model(device, family, called):
    original = tiny(family, device)
    report = patch(patched := copy.deepcopy(original))
    assert set(report.replaced.values()) == FAMILIES[family][1] and not report.left
    torch.testing.assert_close(patched.state_dict(), original.state_dict(), rtol=0, atol=0)
    wanted = step(original, device)
    assert not called and ("aux_loss" in wanted) == ("moe" in FAMILIES[family][1])
    assert_same(step(patched, device), wanted)
    in_fp32 = {kernel.split()[-1].replace("gated_mlp", "swiglu") for kernel in FAMILIES[family][1]}
    assert called == in_fp32 - {"cross_entropy"}


def test_in_bf16_the_gradients_are_nearer_to_fp32s_than_the_librarys(device, called):
    original = tiny("Qwen3", device, tie_word_embeddings=True, initializer_range=0.05).bfloat16()
    patch(patched := copy.deepcopy(original))
    exact = step(copy.deepcopy(original).float(), device, 64)
    ours, theirs = (
        torch.cat([(result[name] - exact[name]).flatten() for name in exact if name.endswith("weight")]).norm()
        for result in (step(patched, device, 64), step(original, device, 64))
    )
    assert ours < theirs and called == FAMILIES["Qwen3"][1] - {"cross_entropy"}


def test_hooks_still_see_the_projections_and_the_last_layer(device, called):
    patched, seen = both("Llama", device)[0].bfloat16(), []
    for module in (patched.model.layers[0].mlp.up_proj, patched.lm_head):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    step(patched, device)
    assert len(seen) == 2 and called == {"rms_norm", "rope", "swiglu", "cross_entropy"}


def test_an_activation_that_is_changed_later_is_called(device):
    patched, original = (model.model.layers[0].mlp for model in both("Llama", device))
    patched.act_fn = original.act_fn = torch.nn.ReLU()
    assert torch.equal(patched(x := torch.randn(3, 32, device=device)), original(x))


class TestDeferredLogits:
    @pytest.fixture(params=[9, 40], ids=["few rows", "more rows than features"])
    def outputs(self, device, request):
        """Each model with its output, the patched one first."""
        tokens = torch.randint(50, (1, request.param), device=device)
        return [(model, model(tokens, labels=tokens)) for model in both("Llama", device)]

    def test_nothing_computes_them_unasked(self, outputs):
        output = outputs[0][1]
        widened = output.logits.detach().float()
        output.loss.backward()
        assert output.logits.shape == outputs[1][1].logits.shape and output.logits.requires_grad
        assert output.logits.values_of.factors and widened.values_of.factors

    def test_they_have_a_gradient(self, outputs):
        for _, output in outputs:
            (output.loss + output.logits[:, 1:].square().mean()).backward()
        assert_same(*([weight.grad for weight in model.parameters()] for model, _ in outputs))

    def test_they_are_those_of_the_forward_pass_after_a_step(self, outputs):
        for model, output in outputs:
            output.loss.backward()
            model.lm_head.weight.data.zero_()
        assert_same(*(output.logits for _, output in outputs))

    def test_a_change_that_no_backward_pass_announced_is_an_error(self, outputs):
        model, output = outputs[0]
        model.lm_head.weight.detach().zero_()
        with pytest.raises(RuntimeError, match="has changed since the forward pass"):
            output.logits.sum()

    def test_they_serve_as_any_tensor(self, outputs):
        got, wanted = (output.logits.detach() for _, output in outputs)
        assert_same((got.tolist(), pickle.loads(pickle.dumps(got))), (wanted.tolist(), wanted))
        assert_same(swiglu(got, got), torch.nn.functional.silu(wanted) * wanted)
        assert_same(got.mul_(2).cpu().numpy(), 2 * wanted.cpu().numpy())

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_in_evaluation(self, device, mode):
        tokens = torch.randint(50, (2, 5), device=device)
        with mode():
            got, wanted = (model(tokens, labels=tokens, return_dict=False)[:2] for model in both("Llama", device))
        assert_same(got, wanted)


def test_a_loss_of_the_users_gets_real_logits_and_a_compiled_one_of_ours_is_still_fused(device, called):
    patched, _ = both("Llama", device)
    patched.loss_function = torch.compile(ours := patched.loss_function)
    fused = step(patched, device)["loss"]
    assert "cross_entropy" not in called
    patched.loss_function = functools.wraps(patched.loss_function)(lambda **given: 2 * ours(**given))
    assert_same(step(patched, device)["loss"], 2 * fused)


def test_only_the_users_positions_are_searched_for_packed_sequences(device, monkeypatch):
    """The search waits for the GPU."""
    (patched, original), searches = both("Qwen3", device, use_cache=False), []
    search = transformers.masking_utils.find_packed_sequence_indices
    monkeypatch.setattr(transformers.masking_utils, search.__name__, lambda ids: searches.append(ids) or search(ids))
    plain = step(patched, device)
    assert not searches
    packed = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=device)
    assert_same(step(patched, device, position_ids=packed), step(original, device, position_ids=packed))
    assert_same(plain, step(original, device))
    assert len(searches) == 3


@pytest.mark.parametrize("change", ["hook", "forward", "eps"])
def test_a_norm_of_the_heads_that_was_changed_is_called(device, called, change):
    models = both("Qwen3", device)
    for model in models:
        norm = model.model.layers[0].self_attn.k_norm
        if change == "hook":
            norm.register_forward_hook(lambda module, inputs, output: 2 * output)
        elif change == "forward":
            norm.forward = functools.partial(torch.mul, norm.weight)
        else:
            norm.variance_epsilon = 0.5
    assert_same(*(step(model, device) for model in models))
    assert "rope" in called


def test_the_model_keeps_its_signature():
    patched, original = both("Llama", "cpu")
    assert inspect.signature(patched.forward) == inspect.signature(original.forward)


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


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("searches", [False, True])
def test_ddp_with_an_expert_that_gets_no_token(device, process_group, searches):
    original = tiny("Qwen3Moe", device, num_experts=64)
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(original), find_unused_parameters=searches)
    assert "module.lm_head" in patch(wrapped).replaced
    step(wrapped, device)  # DDP raises in the second step if a parameter got no gradient in the first
    assert_same(step(wrapped, device), step(original, device))


@pytest.mark.parametrize("patched_first", [False, True])
def test_fsdp2(device, process_group, called, patched_first):
    from torch.distributed.fsdp import fully_shard

    original = tiny("Qwen3", device).bfloat16()
    patch(unsharded := copy.deepcopy(original))
    sharded, mesh = copy.deepcopy(unsharded if patched_first else original), init_device_mesh(device.type, (1,))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    assert not patch(sharded).left
    got = {name: each.to_local() if hasattr(each, "to_local") else each for name, each in step(sharded, device).items()}
    assert called == FAMILIES["Qwen3"][1] - {"cross_entropy"}
    assert_same(got, step(unsharded, device))


@pytest.mark.gpu  # it also runs in emulation, but takes too long for CI
def test_ddp_and_fsdp2_on_two_ranks():
    subprocess.run([sys.executable, Path(__file__).with_name("two_ranks.py")], check=True, timeout=300)


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_is_one_graph_for_all_layers(device, whole):
    patched, graphs = (
        both("Qwen3", device, use_cache=False, num_hidden_layers=2, initializer_range=0.02)[0].bfloat16(),
        [],
    )
    wanted = step(patched, device)
    torch.compiler.reset()
    record = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    for module in [patched] if whole else patched.model.layers:
        module.compile(fullgraph=True, backend=record)
    torch.testing.assert_close(step(patched, device), wanted, rtol=0.05, atol=0.01)
    assert len(graphs) == 1 and "fkverify.gated_mlp" in graphs[0] and "fkverify.rms_norm_rope" in graphs[0]


def test_a_model_that_is_compiled_whole_still_defers_its_logits(device):
    (patched, original), graphs = both("Qwen3Moe", device, use_cache=False), []
    step(patched, device)  # in which the library adds its hooks, as no graph can
    torch.compiler.reset()
    patched.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    got = step(patched, device)
    assert got["logits"].values_of.factors and len(graphs) == 1 and "fkverify" in graphs[0]
    assert_same(got, step(original, device))


def test_a_compiled_function_can_read_the_logits(device):
    def objective(model, tokens):
        output = model(tokens, labels=tokens, use_cache=False)
        return output.loss + output.logits.float().logsumexp(-1).mean()

    torch.compiler.reset()
    (patched, original), tokens = both("Llama", device), torch.randint(50, (2, 5), device=device)
    torch.compile(objective, backend="aot_eager")(patched, tokens).backward()
    objective(original, tokens).backward()
    assert_same(*([weight.grad for weight in model.parameters()] for model in (patched, original)))


def test_it_compiles_to_one_graph(device):
    patched, _ = both("Qwen2Moe", device, output_router_logits=False)
    block, x = patched.model.layers[0].mlp, torch.randn(2, 9, 32, device=device)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def test_a_copy_uses_its_own_weights(device, called):
    patched, _ = both("Llama", device)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert all(gradient is not None for gradient in step(other, device).values())
        assert called == EVERY - {"cross_entropy"} | {"swiglu"}
        called.clear()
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
        (lambda: tiny("Gemma"), "left model.layers.0.mlp: GemmaMLP is not one of the"),
        (lambda: tiny("Llama").double(), "left model.layers.0.self_attn and 5 more: it is in float64"),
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
    assert report.replaced["model.layers.1.mlp"] == "gated_mlp" and model.loss_function is print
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
