"""Trains a small Qwen3-MoE on the source of Python's standard library: as it is, with `patch`, and with Liger.

    python examples/train_moe.py [--steps 200]

It needs transformers, liger-kernel, and a GPU with 80 GB for the float64 gradient. Liger's search for tiles takes some
minutes; LIGER_FUSED_MOE_AUTOTUNE=0 turns it off.
"""

import argparse
import copy
import gc
import re
import sysconfig
import time
from collections import Counter
from pathlib import Path

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from fkverify.kernels.transformers import patch

# The layers of Qwen3-30B-A3B with half of its experts, and a smaller vocabulary: 1.4 billion parameters.
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 32768,
}
UNTIMED = 10  # steps, in which kernels are compiled


def new_model(sizes, device):
    torch.manual_seed(0)
    with torch.device(device):
        config = Qwen3MoeConfig(**sizes, norm_topk_prob=True, output_router_logits=True, use_cache=False)
        return Qwen3MoeForCausalLM(config).bfloat16()


def batches(shape, vocabulary):
    """[steps, sequences, length]. A token is a word or a sign, and all rare ones share the last number."""
    words, count = [], torch.Size(shape).numel()
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if len(words) < count:
            words += re.findall(r"\w+|\S", path.read_text(errors="replace"))
    numbers = {word: number for number, (word, _) in enumerate(Counter(words).most_common(vocabulary - 1))}
    text = torch.tensor([numbers.get(word, vocabulary - 1) for word in words])
    starts = torch.randint(len(text) - shape[2], (*shape[:2], 1), generator=torch.Generator().manual_seed(0))
    return text[starts + torch.arange(shape[2])]


def gradients(model, tokens):
    return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))


def exact_gradients(model, tokens):
    wide = copy.deepcopy(model).double()
    wide.set_experts_implementation("eager")  # the only one that takes float64
    wide.gradient_checkpointing_enable({"use_reentrant": False})
    return [gradient.float() for gradient in gradients(wide, tokens)]


def relative_error(got, exact):
    errors = torch.stack([(ours - right).norm() for ours, right in zip(got, exact, strict=True)])
    return float(errors.norm() / torch.stack([right.norm() for right in exact]).norm())


def train(model, data):
    """Each step's loss, and the seconds that all but the first few took."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True), []
    for step, tokens in enumerate(data):
        if step in (0, UNTIMED):
            losses = [float(loss) for loss in losses]  # waits for the GPU
            start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [float(loss) for loss in losses], time.perf_counter() - start


def with_liger(model):
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe

    apply_liger_kernel_to_qwen3_moe(model=model)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if steps <= UNTIMED or not torch.cuda.is_available():
        parser.error(f"it needs a GPU, and more than {UNTIMED} steps")
    data = batches((steps, 8, 1024), SIZES["vocab_size"]).cuda()
    exact = exact_gradients(new_model(SIZES, "cuda"), data[0])
    # Liger goes last, as it changes the library's classes for every model.
    for name, change in {"unpatched": id, "patched": lambda model: print(patch(model)), "Liger": with_liger}.items():
        change(model := new_model(SIZES, "cuda"))
        gc.collect()  # the model before it, which would count towards the peak
        error = relative_error(gradients(model, data[0]), exact)
        torch.cuda.reset_peak_memory_stats()
        losses, seconds = train(model, data)
        peak = torch.cuda.max_memory_allocated() - sum(gradient.nbytes for gradient in exact)
        print(
            f"{name}: {data[UNTIMED:].numel() / seconds:.0f} tokens/s, {peak / 2**30:.2f} GiB, first gradient's error "
            f"{error:.2e}, loss from {losses[0]:.3f} to {sum(losses[-10:]) / 10:.3f}"
        )


if __name__ == "__main__":
    main()
