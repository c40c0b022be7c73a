"""fkverify check examples/geglu.py:GEGLU examples/geglu.py:liger --budget relaxed --contract examples/geglu.py:ONCE"""

import torch.nn.functional as F
from liger_kernel.ops.geglu import LigerGELUMulFunction

import fkverify


def geglu(gate, up):
    return F.gelu(gate, approximate="tanh") * up


GEGLU = fkverify.Op.from_reference("geglu", geglu, shapes={"gate": "rows cols", "up": "rows cols"})
ONCE = fkverify.Contract(in_place=("saved_tensors",))  # Liger's backward pass cannot be repeated


def liger(gate, up):
    """On copies: its backward pass overwrites what it is given, which would be a finding."""
    return LigerGELUMulFunction.apply(gate.clone(), up.clone())
