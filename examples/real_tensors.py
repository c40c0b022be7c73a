"""Captures the MLP activations and the logits of a real model on real text, and compares ours, torch and Liger on them.

python examples/real_tensors.py [MODEL]

MODEL is a folder or a name on the Hugging Face hub. It needs `pip install transformers liger-kernel`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fkverify
from fkverify.records import text
from fkverify.records.runs import merge

TEXT = """The capital of France is Paris. Water boils at 100 degrees Celsius at sea level, and freezes at 0. The days of
the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday.
Count with me: 1, 2, 3, 4, 5, 6, 7, 8."""


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    mlps = [layer.mlp for layer in model.model.layers[::5]]
    with tempfile.TemporaryDirectory() as folder:
        files = {op: Path(folder, f"{op}.safetensors") for op in ("swiglu", "cross_entropy")}
        gates, ups = [mlp.gate_proj for mlp in mlps], [mlp.up_proj for mlp in mlps]
        with (
            fkverify.capture("swiglu", files["swiglu"], gate=gates, up=ups),
            fkverify.capture(
                "cross_entropy", files["cross_entropy"], logits=model.lm_head, target=tokens[:, 1:], reduction="none"
            ),
            torch.no_grad(),
        ):
            model(tokens[:, :-1])
        runs = {
            (op, target): fkverify.check(op, target, inputs=file, dtypes=["bf16", "fp32"])
            for op, file in files.items()
            for target in ("ours", "torch", "liger")
        }
    print(text.rows(sorted(merge(runs.values()).rows, key=lambda row: (row.op, row.output, row.dtype))))
    return runs


if __name__ == "__main__":
    main(*sys.argv[1:])
