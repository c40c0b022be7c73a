"""Names the lines of source that lose a kernel its accuracy."""

from fkverify.explaining.account import Account
from fkverify.explaining.examples import explain
from fkverify.explaining.launches import watching

__all__ = ["Account", "explain", "watching"]
