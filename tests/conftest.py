import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from fkverify import cli, ops, targets
from fkverify.checking.judge import Judge
from fkverify.generating.space import Space
from fkverify.records import budgets, profiles
from fkverify.running import devices


def _has_hopper_and_cute():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) and find_spec("cutlass")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("hopper") and not _has_hopper_and_cute():
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU and CuTe DSL"))


@pytest.fixture
def device():
    """A GPU if there is one; otherwise the CPU, under emulation."""
    where = devices.load()
    with where.active():
        yield where.torch


@pytest.fixture
def emulated():
    with devices.load("cpu").active():
        yield


@pytest.fixture
def judged(device):
    """Judges one case, which is the op's usual one but for `pins`."""

    def judge(op, target, pins=None, dtype="bf16", budget="strict", extent=None, seed=0):
        op = ops.load(op)
        kernel = targets.load(op, target)
        space = Space(op, kernel.options, dtype, profiles.load("ci"), seed)
        return Judge(op, kernel, budgets.load(budget), devices.load())(space.case(space.usual(pins, extent)))

    return judge


@pytest.fixture
def command(capsys):
    """Runs the command line in this process: (exit code, stdout, stderr)."""

    def run(*arguments):
        code = cli.main([str(each) for each in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def source_copy(tmp_path_factory):
    """The project's files, to build from without leaving anything in the checkout."""
    generated = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(
        Path(__file__).parent.parent, tmp_path_factory.mktemp("build") / "source", symlinks=True, ignore=generated
    )
