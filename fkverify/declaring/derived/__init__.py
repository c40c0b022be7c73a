"""The parts of an op, from a few lines of plain PyTorch and the names of its sizes: `Op.from_reference`."""

from fkverify.declaring.derived.coverage import cases_of
from fkverify.declaring.derived.definition import define
from fkverify.declaring.derived.reference import meaning_of

__all__ = ["cases_of", "define", "meaning_of"]
