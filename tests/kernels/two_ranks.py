"""Trains a patched model on two ranks, beside the library's own on one. Both ranks share one GPU, or are emulated.

python tests/kernels/two_ranks.py
"""

import copy
import itertools
import tempfile

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from fkverify.kernels.transformers import patch
from fkverify.running import devices

RANKS, STEPS = 2, 2
# In bf16 a gradient is off by about 0.01. One that lacks the other rank's half would be off by 0.7.
MOST = 0.04


def new_model(device, tied):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 24, "head_dim": 16, "vocab_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(**sizes, **heads, tie_word_embeddings=tied, use_cache=False)
    return transformers.Qwen3ForCausalLM(config).to(device)


def sharded(model):
    mesh, policy = init_device_mesh(model.device.type, (RANKS,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    return model


def train(model, batches, autocasts):
    """Each step's gradients, and its logits, which are read only after the weights have changed."""
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
    for tokens in batches:
        optimizer.zero_grad()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocasts):
            output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
        results.append((output.logits.detach().float(), [weight.grad for weight in model.parameters()]))
    return results


def error(got, exact, rank):
    if hasattr(got, "to_local"):
        got, exact = got.to_local(), exact.chunk(RANKS)[rank]
    return float((got - exact).norm() / exact.norm())


def run(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    where = devices.load()
    for wrap, tied in itertools.product((DistributedDataParallel, sharded), (False, True)):
        original = new_model(where.torch, tied)
        batches = torch.randint(50, (STEPS, RANKS, 40)).to(where.torch)
        patch(patched := copy.deepcopy(original))
        wrapped = wrap(patched)
        with where.active():
            got = train(wrapped, batches[:, rank, None], autocasts=wrap is not sharded)
        errors = []
        for (logits, gradients), exact in zip(got, train(original, batches, autocasts=False), strict=True):
            errors += [
                error(*pair, rank) for pair in zip([logits[0], *gradients], [exact[0][rank], *exact[1]], strict=True)
            ]
        print(f"rank {rank}, {wrap.__name__}, {tied=}: the worst of {len(errors)} errors is {max(errors):.4f}")
        assert all(each < MOST for each in errors)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), RANKS)
