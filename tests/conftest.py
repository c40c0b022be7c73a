import gc
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import fkverify
from fkverify import cli, ops, targets
from fkverify.checking.judge import Judge
from fkverify.generating.space import Space
from fkverify.records import budgets, profiles
from fkverify.records.results import DIGEST_RANGE
from fkverify.running import devices
from fkverify.running.storing import context

# The collector would spend a tenth of the time walking torch's objects. On a GPU, garbage may hold scarce memory.
if not torch.cuda.is_available():
    gc.set_threshold(20_000)
    # Before any test pretends a GPU, so that autograd starts no threads and the commands can fork their workers.
    torch.ones((), requires_grad=True).backward()


def _has_hopper_and_cute():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) and find_spec("cutlass")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("hopper") and not _has_hopper_and_cute():
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU and CuTe DSL"))


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        (program,) = marker.args
        if not shutil.which(program):
            if os.environ.get("CI") == "true":
                pytest.fail(f"needs {program}, which CI must install", pytrace=False)
            pytest.skip(f"needs {program}")


@pytest.fixture(autouse=True)
def default_profile(monkeypatch):
    """`--fk-profile` is for `properties`, which may run beside these tests."""
    monkeypatch.setattr(context, "profile", None)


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
    """Judges one case, which is the op's usual one but for `settings`."""

    def judge(op, target, settings=None, dtype="bf16", budget="strict", extent=None, seed=0):
        op = ops.load(op)
        kernel = targets.load(op, target)
        space = Space(op, kernel.options, dtype, profiles.load("ci"), seed)
        return Judge(op, kernel, budgets.load(budget), devices.load())(space.case(space.usual(settings, extent)))

    return judge


@pytest.fixture
def checked():
    """A check that is cut down to one of its own cases: the op's usual one, but for `settings`.

    Unlike `judged`, it shows that the profile has the case, and gives a run with shrunk findings.
    """

    def check(op, target, settings=None, dtype="bf16", extent=None, profile="quick", **options):
        declared, where = ops.load(op), devices.load(options.get("device"))
        with where.active():
            named = targets.load(declared, target).options
        space = Space(declared, named, dtype, profiles.load(profile), 0, not where.emulated, running_dtypes=(dtype,))
        cases, wanted = [space.case(choice) for choice in space.choices()], space.case(space.usual(settings, extent))
        assert wanted in cases, f"{profile} has no case {wanted.describe()}"
        alone = cases.index(wanted), len(cases)
        run = fkverify.check(op, target, profile=profile, dtypes=dtype, shard=alone, **options)
        assert run.checks[0].digest == wanted.digest() % DIGEST_RANGE, "the check has other cases than the op's space"
        return run

    return check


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
