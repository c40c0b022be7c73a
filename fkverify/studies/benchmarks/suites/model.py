"""A training step of a Qwen3 of transformers, without the optimiser. Errors are against the same model in fp32."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fkverify.errors import CannotVerify
from fkverify.references.model import Exact, Piece
from fkverify.studies.benchmarks.timing import Timed
from fkverify.studies.benchmarks.workload import Workload

try:
    import transformers
    from transformers.models.qwen3 import modeling_qwen3
except ModuleNotFoundError as error:
    raise CannotVerify(f"the benchmark of a model needs `pip install transformers`: {error}") from None

from fkverify.kernels.transformers import patch

_SHARED = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "use_cache": False}
MODELS = {  # hidden size, intermediate size, heads, layers, sequences and their length
    "Qwen3-0.6B": (1024, 3072, 16, 28, 4, 2048),
    "Qwen3-8B, 4 layers": (4096, 12288, 32, 4, 4, 2048),
    "Qwen3-4B, 6 layers": (2560, 9728, 32, 6, 5, 1300),
    "Qwen3-1.7B, 14 layers": (2048, 6144, 16, 14, 3, 1500),
}
_CHECKED = {"model.layers.0.self_attn.q_proj.weight": "d_q_proj", "model.layers.0.mlp.up_proj.weight": "d_up_proj"}
_CHECKED["lm_head.weight"] = "d_lm_head"
_CHECKED_ROWS = slice(4096)


def _gradients(model: Any, tokens: Tensor) -> Callable[[], dict[str, Tensor]]:
    names, parameters = zip(*model.named_parameters(), strict=True)
    places = {short: names.index(name) for name, short in _CHECKED.items()}

    def step() -> dict[str, Tensor]:
        gradients = torch.autograd.grad(model(tokens, labels=tokens).loss, parameters)
        return {name: gradients[place] for name, place in places.items()}

    return step


def _sharing_weights(model: Any) -> Any:
    """A copy of the model. No contender changes a weight."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _compile(model: Any) -> None:
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


def _liger(original: Any, tokens: Tensor) -> Timed:
    """Liger changes the library's own module, so its changes are in force during its own steps alone."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    model, before = _sharing_weights(original), dict(vars(modeling_qwen3))
    apply_liger_kernel_to_qwen3(model=model)
    changes = {name: value for name, value in vars(modeling_qwen3).items() if value is not before.get(name)}
    vars(modeling_qwen3).update(before)
    return Timed(mock.patch.multiple(modeling_qwen3, **changes)(_gradients(model, tokens)))


def workload(name: str, hidden: int, inner: int, heads: int, layers: int, batch: int, length: int) -> Workload:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    config = transformers.Qwen3Config(**_SHARED, **sizes, num_hidden_layers=layers)
    with torch.device("cuda"):
        original = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (batch, length))

    def changed(*changes: Callable[[Any], object]) -> Timed:
        model = _sharing_weights(original) if changes else original
        for change in changes:
            change(model)
        return Timed(_gradients(model, tokens))

    def exact() -> Iterator[Piece]:
        wide = copy.deepcopy(original).float()
        parts = [
            {key: each[_CHECKED_ROWS].double() for key, each in _gradients(wide, row[None])().items()} for row in tokens
        ]
        for key in parts[0]:
            value = torch.stack([part[key] for part in parts]).mean(0)
            yield Piece(key, (_CHECKED_ROWS,), Exact(value, value))

    torch.compiler.reset()
    contenders: dict[str, Callable[[], Timed]] = {
        "ours": partial(changed, patch),
        "ours, compiled": partial(changed, patch, _compile),
        "eager": changed,
        "torch.compile": partial(changed, _compile),
        "liger": partial(_liger, original, tokens),
    }
    multiplied = sum(each.weight.numel() for each in original.modules() if isinstance(each, torch.nn.Linear))
    label = f"{name}, {batch} x {length} tokens"
    return Workload("model", label, "bf16", 0, contenders, exact, 6 * tokens.numel() * multiplied)


def workloads(sweep: bool) -> Iterator[Workload]:
    return (workload(name, *sizes) for name, sizes in MODELS.items())
