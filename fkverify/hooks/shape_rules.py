"""Readies torch's rules for the shapes of results, which ops on the meta device follow, at little cost to each fork."""

from __future__ import annotations

import functools
import gc
import importlib
from types import FunctionType

import torch


@functools.cache
def load() -> list[FunctionType]:
    """Imports what they need. Returns the functions among them that would also import Dynamo, to be skipped by it."""
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    code = torch._disable_dynamo(lambda: None).__code__
    wrappers = [each for each in gc.get_objects() if type(each) is FunctionType and each.__code__ is code]
    wrapped = (cell.cell_contents for wrapper in wrappers for cell in wrapper.__closure__ or ())
    return [each for each in wrapped if type(each) is FunctionType]


def do_without_dynamo() -> None:
    """Spares torch's shape rules the import of Dynamo, which takes a second. It lasts, so it is for a fork."""
    for function in load():
        vars(function).setdefault("__dynamo_disable", function)
