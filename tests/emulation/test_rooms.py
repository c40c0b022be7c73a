"""The direction of imports inside `emulation/`: what the two machines share knows neither of them."""

import ast
from pathlib import Path

import pytest

EMULATION = Path(__file__).parents[2] / "fkverify" / "emulation"
ORDER = ["ir", "arithmetic", "core", "unrounded", "ptx", "triton", "runtime"]


def rooms_imported_by(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[2] for name in names if name.startswith("fkverify.emulation.")}


def test_every_room_has_its_place():
    assert {path.parent.name for path in EMULATION.glob("*/__init__.py")} <= set(ORDER)


@pytest.mark.parametrize("room", ORDER)
def test_a_room_imports_only_from_those_before_it(room):
    allowed = set(ORDER[: ORDER.index(room) + 1])
    upward = {path.name: rooms_imported_by(path.read_text()) - allowed for path in (EMULATION / room).rglob("*.py")}
    assert not {name: rooms for name, rooms in upward.items() if rooms}


@pytest.mark.parametrize("line", ["from fkverify.emulation import triton", "import fkverify.emulation.triton.machine"])
def test_an_import_of_a_room_is_seen(line):
    assert rooms_imported_by(line) == {"triton"}
