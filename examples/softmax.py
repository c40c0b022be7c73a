"""fkverify check examples/softmax.py:SOFTMAX examples/softmax.py:liger --budget relaxed

Its backward pass starts from the rounded output, as torch's does, so in 16 bits it fails `strict`.
"""

from liger_kernel.ops.softmax import LigerSoftmaxFunction

import fkverify

SOFTMAX = fkverify.Op.from_reference("softmax", lambda x: x.softmax(-1), shapes={"x": "rows cols"})


def liger(x):
    return LigerSoftmaxFunction.apply(x)
