"""Names the lines of source that lose a kernel its accuracy."""

from fkverify.analysis.explaining.account import Account
from fkverify.analysis.explaining.examples import explain
from fkverify.analysis.explaining.launches import watching

__all__ = ["Account", "explain", "watching"]
