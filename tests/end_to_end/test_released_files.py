"""Files that earlier releases wrote open whole, and their cases replay to the same bits.

Each folder of `data/released` holds what that release wrote, in emulation. They are never made again.
"""

import json
from pathlib import Path

import pytest

import fkverify
from fkverify import Run

RELEASED = Path(__file__).parents[1] / "data" / "released"
FILES = sorted(str(path.relative_to(RELEASED)) for path in RELEASED.glob("*/*.json"))


@pytest.fixture(autouse=True)
def beside_the_users_kernels(monkeypatch):
    monkeypatch.chdir(RELEASED)


def holds(whole, part):
    """Whether `whole` has every value of `part`. It may have further keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("file", FILES)
def test_it_opens_whole(file, tmp_path, command):
    Run.load(file).save(saved := tmp_path / "saved.json")
    assert holds(json.loads(saved.read_text()), json.loads(Path(file).read_text()))
    assert command("report", file, "-o", tmp_path / "report.html")[0] == 0
    assert command("gate", file, "--baseline", file)[0] == Run.load(file).exit_code


@pytest.mark.parametrize("file", FILES)
def test_it_replays_to_the_same_verdict(file):
    assert fkverify.replay(file, device="cpu").exit_code == Run.load(file).exit_code


@pytest.mark.parametrize("file", [file for file in FILES if not file.endswith("ours.json")])
def test_each_worst_element_is_found_again(file):
    """Our own kernels are left out, since a release may change their last bits."""
    for row in Run.load(file).rows:
        again = fkverify.replay(file, only=row.id, device="cpu")
        (worst,) = [each.worst for each in again.rows if each.output == row.output]
        assert (worst.index, worst.got) == (row.worst.index, row.worst.got), row.key
        assert worst.exact == pytest.approx(row.worst.exact, rel=1e-12, abs=0)  # a CPU's own exp has its last bit
