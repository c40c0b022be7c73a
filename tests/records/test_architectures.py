import pytest

from fkverify.errors import CannotVerify
from fkverify.records import architectures


@pytest.mark.parametrize(("typed", "name"), [("SM90a", "sm_90"), ("H100", "sm_90"), (" mi300x", "gfx942")])
def test_a_gpu_is_known_as_people_spell_it(typed, name):
    assert architectures.load(typed).name == name


def test_any_other_is_named():
    with pytest.raises(CannotVerify, match="unknown architecture"):
        architectures.load("sm_75")
