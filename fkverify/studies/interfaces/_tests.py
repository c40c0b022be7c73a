"""A user's op and test, for the `user.py` and the `kernel.py` beside it."""

from importlib import import_module

from fkverify.checking.verify import compare
from fkverify.declaring.op import Op

user = import_module("user")
OP = Op.from_reference("normalise", user.reference, shapes={"x": "rows cols"}, differentiable=[])


def test_normalise() -> None:
    compare(import_module("kernel").normalise, user.reference, user.small(), device="cpu").assert_ok()
