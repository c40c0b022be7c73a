"""fkverify check examples/rms_norm.py:RMS_NORM examples/rms_norm.py:liger"""

import torch
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

import fkverify


def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


RMS_NORM = fkverify.Op.from_reference(
    "rms_norm", rms_norm, shapes={"x": "rows cols", "weight": "cols"}, options={"eps": [1e-6, 1e-5]}
)


def liger(x, weight, eps=1e-6):
    """In its "gemma" mode, which stays in fp32 until the end, and with the upstream gradient left alone."""
    return LigerRMSNormFunction.apply(x, weight, eps, 0.0, "gemma", False)


def liger_as_llama(x, weight, eps=1e-6):
    """This mode rounds before it applies the weight, so it needs `--budget relaxed`."""
    return LigerRMSNormFunction.apply(x, weight, eps, 0.0, "llama", False)
