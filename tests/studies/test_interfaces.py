"""The study of how long each command takes. No time is asserted."""

import pytest

from fkverify import CannotVerify
from fkverify.studies import interfaces


def test_a_command_that_fails_gives_no_time(tmp_path):
    interfaces.make_project("triton", tmp_path)
    kernel = tmp_path / "kernel.py"
    kernel.write_text(kernel.read_text().replace("row * row", "row"))
    with pytest.raises(CannotVerify, match="ended with exit 1"):
        interfaces.seconds("user.py small cpu", tmp_path, TRITON_INTERPRET="1")


def test_the_table_has_each_command_twice_beside_the_interpreter(monkeypatch):
    monkeypatch.setattr(interfaces, "seconds", lambda arguments, folder, **variables: 9 if variables else 1)
    lines = []
    assert interfaces.study(None, lines.append)
    assert lines[-1].count("1.0, 1.0") == 3 * len(interfaces.COMMANDS) and lines[-1].count("9.0") == 2


def test_an_unknown_language_is_refused():
    with pytest.raises(CannotVerify, match="language"):
        interfaces.study("gluon", print)
