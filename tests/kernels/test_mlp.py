import copy

import pytest
import torch
import torch.nn.functional as F

from fkverify.kernels.cross_entropy import cross_entropy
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
