"""On a host with a GPU the real build runs there, and a twin of it in emulation."""

import pytest
import torch

import fkverify

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("inline_extension")]


def test_an_extension_runs_on_both_and_its_twin_shows_a_race(program):
    module, x = program("inline_extension"), torch.randn(3, 200)
    for function in (module.right, lambda x: torch.ops.inline_extension.sum_rows(x, 0, True)):
        real = function(x.cuda())
        with fkverify.emulate():
            assert torch.equal(function(x), real.cpu())
        assert torch.equal(function(x.cuda()), real)
    runs = [fkverify.compare(each, lambda x: x.sum(1), (x,), profile="quick") for each in (module.right, module.racing)]
    assert runs[0].exit_code == 0 and not [gap for gap in runs[0].not_covered if "logic" in gap.what], runs[0]
    assert "race" in {finding.kind for finding in runs[1].findings}, runs[1]


def test_a_cute_function_runs_on_both_wherever_it_was_compiled(program):
    pytest.importorskip("cutlass")
    module, x = program("cute_scaling"), torch.randn(8)
    with fkverify.emulate():
        compiled_in_emulation = module.compiled_for_ffi()
    for function in (module.compiled_at_import, compiled_in_emulation):
        function(x.cuda(), real := torch.empty(8, device="cuda"), 8)
        with fkverify.emulate():
            function(x, emulated := torch.empty(8), 8)
        assert torch.equal(real.cpu(), 2 * x) and torch.equal(emulated, 2 * x)
