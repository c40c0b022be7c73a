"""Digests of some trials of `fkverify study differential`, as an H200 ran them."""

import json
from pathlib import Path

import pytest

from fkverify.studies._trials import PTX_GROUPS
from fkverify.studies._trials.trial import digest

RECORDED = json.loads((Path(__file__).parents[2] / "data" / "h200-ptx-trials.json").read_text())


@pytest.mark.parametrize("group", PTX_GROUPS)
def test_the_machine_gives_an_h200s_bits(group):
    recorded = RECORDED[group]
    assert {trial.name: digest(trial.run("cpu")) for trial in PTX_GROUPS[group]() if trial.name in recorded} == recorded
