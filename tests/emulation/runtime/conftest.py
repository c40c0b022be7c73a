import functools
import importlib.util
import sys
from pathlib import Path

import pytest

from fkverify.emulation.core import launches

SOURCES = Path(__file__).with_name("sources")


@pytest.fixture(scope="session")
def program():
    """Imports one of `sources`, as a user's module is imported: before any emulation."""

    @functools.cache
    def load(name):
        spec = importlib.util.spec_from_file_location(name, SOURCES / f"{name}.py")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture
def kernels():
    """Those that are launched during the test."""
    seen = []
    with launches.observed(lambda kernel, memory: seen.append(kernel)):
        yield seen
