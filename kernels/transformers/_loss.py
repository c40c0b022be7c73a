"""What takes the place of a causal language model's last layer and loss."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator

from fkverify.kernels import _host
from fkverify.kernels._modules import is_plain_linear
from fkverify.kernels.cross_entropy import cross_entropy, linear_cross_entropy
from fkverify.kernels.transformers import _logits

_OF_THE_HEAD = ("labels", "logits_to_keep", "return_dict")  # a model hands all its other arguments to its decoder


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """The loss of a causal language model.

    Each position predicts the next label. `num_items_in_batch` counts the labels of all accumulated batches.
    """
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(-1).to(logits.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    if isinstance(logits, _logits.DeferredLogits) and "for_loss" in vars(logits):
        hidden, weight, buffer_bytes = vars(logits).pop("for_loss")
        loss = linear_cross_entropy(
            _host.as_rows(hidden),
            weight,
            targets,
            ignore_index=ignore_index,
            reduction=reduction,
            buffer_bytes=buffer_bytes,
        )
        _logits.protect_after_backward(loss)
    else:
        loss = cross_entropy(logits.reshape(-1, vocab_size), targets, ignore_index=ignore_index, reduction=reduction)
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)


def _is_our_loss(function: Any) -> bool:
    """Whether it is our loss, or that in `torch.compile`, which has nothing to add to it."""
    if hasattr(function, "_torchdynamo_orig_callable"):
        function = getattr(function, "__wrapped__", None)
    return function is causal_lm_loss


def _spared_features(model: Any) -> int:
    """For each token: the SiLUs and products that dense MLPs no longer keep. With checkpointing no layer would."""
    config = model.config
    is_dense = not hasattr(config, "num_experts_per_tok")
    checkpoints = getattr(model.model, "gradient_checkpointing", False)
    return 2 * config.num_hidden_layers * config.intermediate_size if is_dense and not checkpoints else 0


def _last_layer(model: Any, hidden: Tensor) -> Tensor:
    """The loss may have most of the memory that the MLPs spare, so that it computes fewer logits twice."""
    head = model.lm_head
    # Our fp32 products never take TF32, so where that is allowed cuBLAS is many times as fast.
    allows_tf32 = hidden.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    is_slow = allows_tf32 and _host.product_dtype(hidden) == torch.float32
    if is_slow or not is_plain_linear(head) or head.bias is not None or _host.is_traced(hidden):
        return head(hidden)
    hidden, weight = _host.autocast(hidden, head.weight)
    logits: Any = _logits.defer(hidden, weight, is_lent=hasattr(head, "_is_fsdp_managed_module"))
    spared = hidden.nbytes // hidden.shape[-1] * _spared_features(model) * 3 // 4
    logits.for_loss = hidden, weight, spared if spared > weight.nbytes else None
    return logits


def _deferring(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], /, **replaced: Any) -> Any:
    """Runs the library's `forward` on a shallow copy of the model, whose `lm_head` defers."""
    copy = object.__new__(type(model))
    vars(copy).update(vars(model), lm_head=partial(_last_layer, model), _loss_function=causal_lm_loss, **replaced)
    return type(model).forward(copy, *args, **kwargs)


@torch.compiler.disable
def _after_decoder(decoded: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _deferring(model, args, kwargs, model=lambda **_: decoded)


@torch.compiler.assume_constant_result
def _graph_may_end() -> bool:
    """Dynamo calls this while it traces. `fullgraph=True` and `torch.export` allow no graph break."""
    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


def causal_lm(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The library's own `forward`, with deferred logits if it is given labels.

    A graph must compute all of its outputs, so that of `torch.compile` ends with the decoder. Where it may not, the
    logits are as ever.
    """
    if kwargs.get("labels") is not None and _is_our_loss(model.loss_function):
        if not torch.compiler.is_compiling():
            return _deferring(model, args, kwargs)
        if torch.compiler.is_dynamo_compiling() and _graph_may_end():
            given = {name: value for name, value in kwargs.items() if value is not None and name not in _OF_THE_HEAD}
            return _after_decoder(model.model(*args, **given), model, args, kwargs)
    return type(model).forward(model, *args, **kwargs)
