import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.compiler import ASTSource

from fkverify import ops, precompile, profiles, targets
from fkverify.generate import Space
from fkverify.hooks.launches import HOPPER


def kernels_of(*choices):
    op = ops.load("swiglu")
    target = targets.load(op)
    space = Space(op, target.options, "fp16", profiles.load("quick"), 0)
    return precompile.distinct_kernels(op, target, [space.case(space.usual(each)) for each in choices], HOPPER)


def test_each_kernel_is_listed_once():
    assert len(kernels_of({}, {"values": "large"})) == 2  # forward and backward
    assert len(kernels_of({}, {"gate layout": "misaligned"})) == 4


@pytest.mark.parametrize("as_launched", [False, True])
def test_triton_finds_what_was_compiled_for_it(as_launched, tmp_path, monkeypatch):
    kernel, hits = kernels_of({})[0], []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    kernel.compile(as_launched)
    source = ASTSource(kernel.kernel, kernel.signature, kernel.constants, kernel.hints)
    triton.compile(source, target=HOPPER, options=kernel.options.__dict__)
    assert hits == [False, as_launched]


@pytest.mark.gpu
def test_a_check_compiles_nothing_between_its_cases(tmp_path):
    code = """
import threading, triton, fkverify
from fkverify import precompile
seen, precompile.threads = set(), lambda: 4
triton.knobs.compilation.listener = lambda cache_hit, **_: seen.add((threading.current_thread().name, cache_hit))
fkverify.check("gate_up", profile="quick", dtypes="bf16").assert_ok()
assert ("MainThread", True) in seen and ("MainThread", False) not in seen, seen
"""
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parent.parent, check=True)
