"""Our kernels in a model of the transformers library. Importing this registers `experts_implementation="fkverify"`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

try:
    from transformers import PreTrainedModel
    from transformers.integrations.moe import ExpertsInterface
    from transformers.loss.loss_utils import ForCausalLMLoss
except ImportError as error:
    raise ImportError(f"fkverify.kernels.transformers needs transformers 5 or later ({error})") from error

from fkverify.kernels.transformers import _attention, _decoder, _forwards, _loss, _replacements

__all__ = ["Patched", "patch"]

_IMPLEMENTATION = "fkverify"
ExpertsInterface.register(_IMPLEMENTATION, _replacements.experts)

# The library has no interface for these modules, so their `forward` is replaced. Other families give modules of the
# same shape another meaning, with a clamp, a multiplier or an offset, so only these are touched.
_FAMILIES = ("Llama", "Qwen2", "Qwen3", "Mixtral", "Qwen2Moe", "Qwen3Moe")


@dataclass
class Patched:
    """What `patch` did, by the names of the modules. It prints as a few lines."""

    replaced: dict[str, str] = field(default_factory=dict)  # with which kernel
    left: dict[str, str] = field(default_factory=dict)  # and why

    def __str__(self) -> str:
        lines = []
        for verb, joint, entries in (("replaced", " with", self.replaced), ("left", ":", self.left)):
            for what in dict.fromkeys(entries.values()):
                first, *others = (name for name in entries if entries[name] == what)
                lines.append(f"{verb} {first}{f' and {len(others)} more' if others else ''}{joint} {what}")
        return "\n".join(lines) or "found nothing to replace"


def _why_not_forward(module: nn.Module, suffix: str) -> str | None:
    """A subclass or a copy of the library's class may compute anything. FSDP makes one of a whole model, so there
    the class that counts is the one whose `forward` runs."""
    kind = type(module)
    if isinstance(module, PreTrainedModel):
        kind = next(each for each in kind.__mro__ if "forward" in vars(each))
    if not (kind.__module__.startswith("transformers.models.") and kind.__name__.removesuffix(suffix) in _FAMILIES):
        return f"{kind.__name__} is not one of the library's classes for {', '.join(_FAMILIES)}"
    if "forward" in vars(module) and not _forwards.ours(module):
        return "its forward has been replaced already, as a device map or another patch does"
    return _replacements.why_not_dtype(module)


def _why_not_rope(module: nn.Module) -> str | None:
    rotation = inspect.unwrap(type(module).forward).__globals__.get("apply_rotary_pos_emb")
    if getattr(rotation, "__module__", "").startswith(("transformers.", "kernels.")):
        return None
    return "the library's function for RoPE has been replaced already"


def _patch_forwards(model: nn.Module, report: Patched) -> None:
    forward: Callable[..., object]
    for name, module in model.named_modules():
        kind = type(module).__name__
        if {"gate_proj", "up_proj"} <= dict(module.named_children()).keys():  # PEFT's wrappers pass `hasattr` on
            kernel, forward = "gated_mlp", _replacements.mlp
            reason = _why_not_forward(module, "MLP") or _replacements.why_not_silu(module)
        elif kind.endswith("RMSNorm"):
            kernel, forward, reason = "rms_norm", _replacements.norm, _why_not_forward(module, "RMSNorm")
        elif kind.endswith("Attention"):
            kernel, forward = "rope", _attention.attention
            if not (reason := _why_not_forward(module, "Attention") or _why_not_rope(module)):
                kernel = _attention.prepare(module)
        elif kind.endswith("Router"):
            kernel, forward = "router_logits and route", _replacements.router
            reason = _why_not_forward(module, "TopKRouter")
            if not reason and _replacements.returns_probabilities(module):
                forward = _replacements.router_with_probabilities
        else:
            continue
        if reason:
            report.left[name] = reason
        else:
            _forwards.replace(module, forward)
            report.replaced[name] = kernel


def _patch_experts(model: nn.Module, report: Patched) -> None:
    for name, module in model.named_modules():
        if "is_concatenated" not in vars(module):
            continue
        if reason := _replacements.why_not_experts(module):
            report.left[name] = reason
        else:
            module.config = copy.deepcopy(module.config)  # other models may hold the same object
            module.config._experts_implementation = _IMPLEMENTATION
            report.replaced[name] = "moe"


def _patch_loss(name: str, owner: PreTrainedModel, report: Patched) -> None:
    name, head = f"{name}.loss_function".lstrip("."), f"{name}.lm_head".lstrip(".")
    if not type(owner).__name__.endswith("ForCausalLM"):
        report.left[name] = f"{type(owner).__name__} is no causal language model"
    elif owner.loss_function not in (ForCausalLMLoss, _loss.causal_lm_loss):
        report.left[name] = "it is not the library's loss for a causal language model"
    elif reason := _replacements.why_not_dtype(owner):
        report.left[name] = reason
    else:
        owner.loss_function = _loss.causal_lm_loss
        report.replaced[name] = "cross_entropy"
        if reason := _why_not_forward(owner, "ForCausalLM"):
            report.left[head] = reason
        else:
            _forwards.replace(owner, _loss.causal_lm)
            report.replaced[head] = "linear_cross_entropy"


def _patch_decoder(owner: PreTrainedModel) -> None:
    """It computes nothing differently, so the report does not name it."""
    if not _why_not_forward(owner, "Model"):
        _decoder.prepare(type(owner))
        _forwards.replace(owner, _decoder.decoder)


def patch(model: nn.Module) -> Patched:
    """Puts our MLP, RMSNorm, RoPE, router, experts and loss into a Llama, Qwen2, Qwen3, Mixtral or Qwen MoE model.

    It changes no class, no parameter and no config. `model` may be wrapped, as by DDP or PEFT. Print the result to
    see what was replaced, and what was left and why.
    """
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    owners = {name: module for name, module in modules if isinstance(module, PreTrainedModel)}
    if not owners:
        raise TypeError(f"patch: expected a transformers model or a module that holds one, not {type(model).__name__}")
    report = Patched()
    _patch_forwards(model, report)
    _patch_experts(model, report)
    for owner in owners.values():
        _patch_decoder(owner)
    _patch_loss(*next(iter(owners.items())), report)  # the outermost computes the loss
    return report
