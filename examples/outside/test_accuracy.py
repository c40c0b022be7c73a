import pytest
from my_kernels import l2_normalize

import fkverify


def reference(x, eps=1e-6):
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


OP = fkverify.Op.from_reference("l2_normalize", reference, shapes={"x": "rows cols"}, options={"eps": [1e-6, 1e-3]})


@pytest.mark.accuracy
def test_l2_normalize():
    fkverify.check(OP, l2_normalize).assert_ok()
    fkverify.audit(OP, l2_normalize, arch="sm_90").assert_ok()
