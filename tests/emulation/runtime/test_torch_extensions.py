"""An extension that `load_inline` builds as its module is imported."""

import inspect

import pytest
import torch

import fkverify
from fkverify.emulation.runtime import recipes
from fkverify.errors import Race
from fkverify.hooks import torch_headers

pytestmark = pytest.mark.xdist_group("inline_extension")


@pytest.fixture(scope="module")
def module(program):
    return program("inline_extension")


def compared(kernel):
    example = torch.randn(3, 200, generator=torch.Generator().manual_seed(0)).bfloat16()
    return fkverify.compare(kernel, lambda x: x.sum(1), (example,), profile="quick", device="cpu")


def line_of(module, text):
    return next(at for at, line in enumerate(inspect.getsource(module).splitlines(), start=1) if text in line)


def test_a_function_and_an_op_take_cpu_tensors_for_cudas(module, emulated, kernels):
    x = torch.arange(600.0).view(200, 3).T
    assert torch.equal(module.right(x), x.sum(1))
    assert torch.equal(torch.ops.inline_extension.sum_rows(x.contiguous(), 0, True), x.sum(1))
    assert [kernel.name for kernel in kernels] == ["row_sums"] * 2
    assert "rows" in kernels[1].tensors


def test_outside_emulation_they_are_the_cpus_again(module):
    with fkverify.emulate():
        module.right(x := torch.ones(2, 3))
    assert torch.equal(torch.ops.inline_extension.sum_rows(x, 0, True), x)
    with pytest.raises(RuntimeError, match="not on CUDA"):
        module.right(x)


def test_a_race_names_the_lines_of_the_python_file(module, emulated):
    with pytest.raises(Race) as raised:
        module.racing(torch.randn(1, 64))
    for text in ("parts[threadIdx.x] = sum", "sum += parts[part]"):
        assert f"inline_extension.py:{line_of(module, text)}" in str(raised.value)


def test_a_right_kernel_passes_with_its_logic_tested(module):
    run = compared(module.right)
    assert run.exit_code == 0, run
    assert not [gap for gap in run.not_covered if "logic" in gap.what]


def test_a_result_that_cpp_allocates_and_nothing_writes_is_found(module):
    assert compared(module.skipping_a_row).exit_code == 1


def test_a_fallback_is_not_verified(module):
    run = compared(module.falling_back)
    assert run.exit_code == 2 and "sum_rows" in str(run)


def test_only_the_named_parts_of_torch_are_included():
    headers = torch_headers.only_what_is_named("at::matmul_out(c, a, b); torch::zeros({1}); x.softmax(0);")
    ops = {name for name in headers if name.startswith("ATen/ops/")}
    assert ops == {f"ATen/ops/{op}.h" for op in ("matmul", "zeros", "empty_like")}
    assert "pybind" not in headers["fkverify_torch.h"]


def test_parameters_get_their_names_from_the_source(tmp_path):
    (source := tmp_path / "a.cu").write_text("""
        void run_it(at::Tensor& out,  // [rows]
                    const std::optional<std::pair<int, int>>& sizes, float *scale, int64_t step = 2) { other(a, b); }
        PYBIND11_MODULE(a, m) { m.def("run", &run_it, "doc"); }
    """)
    recipe = recipes.BuildRecipe("a", recipes.units([str(source)], [], []))
    assert recipe.parameter_names("run") == ["out", "sizes", "scale", "step"]
    assert recipe.parameter_names("other") == []
