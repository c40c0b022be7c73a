import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
from triton.compiler import ASTSource

from fkverify import ops, targets
from fkverify.generating.space import Space
from fkverify.hooks.launches import HOPPER
from fkverify.records import profiles
from fkverify.running import precompile


def kernels_of(*choices):
    op = ops.load("swiglu")
    target = targets.load(op)
    space = Space(op, target.options, "fp16", profiles.load("quick"), 0)
    return precompile.distinct_kernels(op, target, [space.case(space.usual(each)) for each in choices], HOPPER)


def test_each_kernel_is_listed_once():
    assert len(kernels_of({}, {"values": "large"})) == 2  # forward and backward
    assert len(kernels_of({}, {"gate layout": "misaligned"})) == 4


def test_triton_finds_what_the_helpers_compiled(tmp_path, monkeypatch):
    (*kernels, left_out), hits = kernels_of({}, {"gate layout": "misaligned"}), []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    precompile.fill_cache(kernels, 2)
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    for each in (*kernels, left_out):
        source = ASTSource(each.kernel, each.signature, each.constants, each.hints)
        triton.compile(source, target=HOPPER, options=each.options.__dict__)
    assert hits == [True, True, True, False]


def test_a_helper_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(precompile, "_PATIENCE", 0.1)
    failing, hanging = (SimpleNamespace(prepare_launch=each) for each in (lambda: 1 / 0, signal.pause))
    before = multiprocessing.active_children()
    precompile.fill_cache([failing, hanging], 2)
    assert set(multiprocessing.active_children()) <= set(before)


def test_ctrl_c_leaves_a_helper_to_its_parent(tmp_path):
    interrupted = SimpleNamespace(prepare_launch=lambda: signal.raise_signal(signal.SIGINT))
    precompile.fill_cache([None, interrupted, None, SimpleNamespace(prepare_launch=(tmp_path / "went on").touch)], 2)
    assert (tmp_path / "went on").exists()


@pytest.mark.gpu
def test_a_check_compiles_nothing_between_its_cases(tmp_path):
    code = """
import triton, fkverify
from fkverify.running import precompile
hits, precompile.processes = [], lambda: 4
def listen(*_):
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
fkverify.check("gate_up", profile="quick", dtypes="bf16", progress=listen).assert_ok()
assert hits and all(hits), hits
"""
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True)


def test_a_check_does_not_wait_for_inductor_to_be_imported():
    code = "import sys, fkverify; fkverify.check; assert not {'torch._inductor', 'torch._dynamo'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
