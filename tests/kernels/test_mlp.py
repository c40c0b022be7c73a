import copy

import pytest
import torch
import torch.nn.functional as F

from fkverify.kernels.cross_entropy import cross_entropy
from fkverify.kernels.mlp import gated_mlp
from fkverify.kernels.swiglu import SwiGLUMLP


@pytest.mark.parametrize(("family", "bias"), [("Llama", False), ("Llama", True), ("Qwen2", False)])
def test_it_loads_a_transformers_mlp(device, family, bias):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 70, "num_attention_heads": 2, "mlp_bias": bias}
    module = getattr(getattr(transformers.models, family.lower()), f"modeling_{family.lower()}")
    theirs = getattr(module, f"{family}MLP")(getattr(transformers, f"{family}Config")(**sizes)).to(device)
    ours, x = SwiGLUMLP(32, 70, bias, inplace_backward=True, device=device), torch.randn(2, 5, 32, device=device)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(
        *(torch.autograd.grad(each(x).square().sum(), list(each.parameters())) for each in (ours, theirs))
    )


def loss_curve(model, dtype, ours, batches):
    """Master weights and their updates are float64, so that the curves differ by the forward and backward alone."""
    master, losses = copy.deepcopy(model).double(), []
    for tokens, target in batches:
        embed, mlp, head = working = copy.deepcopy(master).to(dtype)
        x = embed(tokens)
        hidden = mlp(x) if ours else mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))
        loss = (cross_entropy if ours else F.cross_entropy)(head(x + hidden), target)
        for weight, gradient in zip(
            master.parameters(), torch.autograd.grad(loss, list(working.parameters())), strict=True
        ):
            weight.data -= 0.5 * gradient
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)


def test_training_follows_float64_at_least_as_closely_as_eager(device):
    torch.manual_seed(0)
    model = torch.nn.ModuleList([torch.nn.Embedding(64, 32), SwiGLUMLP(32, 96), torch.nn.Linear(32, 64)]).to(device)
    tokens = torch.randint(64, (80, 128)).to(device)
    target = torch.where(torch.rand(80, 128).to(device) < 0.8, (7 * tokens + 3) % 64, tokens)
    batches = list(zip(tokens, target, strict=True))
    exact = loss_curve(model, torch.float64, False, batches)
    ours, eager = ((loss_curve(model, torch.bfloat16, each, batches) - exact).norm() for each in (True, False))
    assert exact[-1] < exact[0] / 3 and ours <= eager


def fused(device, **options):
    torch.manual_seed(0)
    mlp = SwiGLUMLP(32, 72, device=device, dtype=torch.bfloat16, **options)
    return mlp, torch.randn(2, 5, 32, device=device, dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.up_proj.register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda mlp: setattr(mlp.activation, "down_multiplier", 2.0),
        lambda mlp: setattr(mlp, "up_proj", torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())),
        lambda mlp: setattr(mlp.down_proj, "bias", torch.nn.Parameter(torch.ones_like(mlp.down_proj.weight[:, 0]))),
    ],
    ids=["hook", "multiplier", "adapter", "bias"],
)
def test_the_module_is_fused_only_where_that_means_the_same(device, change):
    mlp, x = fused(device)
    assert torch.equal(mlp(x), gated_mlp(x, *mlp.parameters()))
    change(mlp)
    assert torch.equal(mlp(x), mlp.down_proj(mlp.activation(mlp.gate_proj(x), mlp.up_proj(x))))


def test_a_second_backward_pass_gives_the_same_bits(device):
    mlp, x = fused(device)
    loss, leaves = mlp(x).square().sum(), (x, *mlp.parameters())
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=keep) for keep in (True, False))
    assert all(map(torch.equal, first, second))


def test_the_order_of_the_weights_in_memory_changes_no_bit(device):
    mlp, x = fused(device)
    gate, up, down = mlp.parameters()
    wanted = gated_mlp(x, gate, up, down)
    assert torch.equal(gated_mlp(x, *torch.stack([gate, up]), down), wanted)
    assert torch.equal(gated_mlp(x, *reversed(torch.stack([up, gate]).unbind()), down), wanted)
    assert torch.equal(gated_mlp(x, gate, gate, down), gated_mlp(x, gate, gate.clone(), down))


def test_autocast(device):
    mlp, x = fused(device)
    wanted = mlp(x)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(mlp.float()(x.float()), wanted)


def test_bad_input(emulated):
    x, weight = torch.zeros(3, 4), torch.zeros(6, 4)
    with pytest.raises(ValueError, match=r"w_down \[H, I\], not .* w_down \[6, 4\]"):
        gated_mlp(x, weight, weight, weight)
    with pytest.raises(TypeError, match=r"one dtype, not x torch\.float16, w_gate torch\.float32"):
        gated_mlp(x.half(), weight, weight, weight.T)


@pytest.mark.parametrize("frozen", ["gate_proj", "up_proj"])
def test_a_frozen_projection_changes_no_other_gradient(device, frozen):
    mlp, x = fused(device)
    leaves = [x, *(weight for name, weight in mlp.named_parameters() if frozen not in name)]
    wanted = torch.autograd.grad(mlp(x).square().sum(), leaves)
    getattr(mlp, frozen).requires_grad_(False)
    torch.testing.assert_close(torch.autograd.grad(mlp(x).square().sum(), leaves), wanted)


def test_a_second_derivative_is_refused(device):
    mlp, x = fused(device)
    (d_x,) = torch.autograd.grad(mlp(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="gated_mlp has no second derivative"):
        d_x.sum().backward()
