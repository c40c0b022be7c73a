"""Real tensors: `capture` records an op's inputs from a running model, and `check(inputs=...)` makes cases of them."""

from fkverify.generating.captures.as_cases import cases, values
from fkverify.generating.captures.file_format import FORMAT, read_once
from fkverify.generating.captures.recorder import Recorder, capture

__all__ = ["FORMAT", "Recorder", "capture", "cases", "read_once", "values"]
