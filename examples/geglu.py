"""fkverify check examples/geglu.py:GEGLU examples/geglu.py:liger --budget relaxed"""

import torch.nn.functional as F
from liger_kernel.ops.geglu import LigerGELUMulFunction

import fkverify


def geglu(gate, up):
    return F.gelu(gate, approximate="tanh") * up


GEGLU = fkverify.Op.from_reference("geglu", geglu, shapes={"gate": "rows cols", "up": "rows cols"})


def liger(gate, up):
    """On copies: its backward pass overwrites what it is given, which would be a finding."""
    return LigerGELUMulFunction.apply(gate.clone(), up.clone())
