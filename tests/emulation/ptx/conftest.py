"""Builds a file of CUDA C++ that lies beside the tests, and launches its kernels on the PTX machine."""

import re
import struct
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from fkverify.emulation.core.ptx_launch import PtxLaunch
from fkverify.emulation.ptx import launcher
from fkverify.emulation.runtime import compilers
from fkverify.records import architectures


def packed(value):
    if isinstance(value, torch.Tensor):
        return struct.pack("Q", value.data_ptr())
    return value if isinstance(value, bytes) else struct.pack("f" if isinstance(value, float) else "i", value)


class Source:
    def __init__(self, folder, name, arch):
        self.path, self.gpu = Path(__file__).with_name(name), architectures.load(arch)
        command = [compilers.nvcc(), "-ptx", "-lineinfo", "-std=c++17", f"-arch={arch}", self.path, "-o", folder / name]
        compilers.run(command, name)
        self.ptx = (folder / name).read_text()

    def launch(self, entry, grid, block, *arguments, **options):
        tensors = {f"argument {at}": each for at, each in enumerate(arguments) if isinstance(each, torch.Tensor)}
        grid, block = ((*each, 1, 1)[:3] if isinstance(each, tuple) else (each, 1, 1) for each in (grid, block))
        tensors |= options.pop("tensors", {})
        parameters = tuple(map(packed, arguments))
        launch = PtxLaunch(
            ptx=self.ptx, entry=entry, grid=grid, block=block, parameters=parameters, tensors=tensors, **options
        )
        launcher.run(launch, self.gpu)

    def line(self, mark):
        """Of the one line that ends in that comment."""
        (number,) = [at for at, text in enumerate(self.path.read_text().splitlines(), 1) if text.endswith(f"// {mark}")]
        return f"{self.path.name}:{number}"

    def assert_names(self, error, *marks):
        assert {self.line(mark) for mark in marks} <= set(re.findall(r"\w+\.cu:\d+", str(error.value))), error.value


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return cache(partial(Source, tmp_path_factory.mktemp("ptx")))
