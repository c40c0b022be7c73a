"""The regimes that a derived op's float tensors get."""

from __future__ import annotations

from fkverify.declaring import regimes
from fkverify.declaring.cases import Axis

ON_LONG_ROWS = ("ties", "large", "offset", "tiny", "subnormal", "wide", "whole range", regimes.MASKED)
_TRIED = (regimes.NORMAL, *ON_LONG_ROWS, "one offset", "outliers", "zero rows", regimes.UNUSED)
AXIS = Axis("values", _TRIED, milder=regimes.milder_forms(_TRIED))
