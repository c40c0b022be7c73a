"""Builds of CUDA C++: their cache, their errors and their flags. Their sources are tiny, to build quickly."""

import shutil
import sysconfig

import pytest
import torch

import fkverify
from fkverify.emulation.runtime import builds, compilers, flags, recipes, torch_extensions
from fkverify.errors import CannotVerify, EmulationUnsupported
from fkverify.hooks import architecture, builders, torch_headers

SM_80, SM_90, SM_100 = map(architecture.load, ("sm_80", "sm_90", "sm_100"))


def recipe(folder, *cuda_flags):
    return recipes.BuildRecipe("tiny", recipes.units([str(folder / "tiny.cu")], [], cuda_flags))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its name has a space."""
    monkeypatch.setenv("FKVERIFY_CACHE_DIR", str(tmp_path / "the cache"))
    (folder := tmp_path / "my kernels").mkdir()
    (folder / "value.h").write_text("#define VALUE 12345\n")
    (folder / "tiny.cu").write_text('#include "value.h"\n__global__ void tiny(int* x) { *x = VALUE; }\n')
    return folder


def test_a_build_is_kept_until_a_header_changes(folder, capsys):
    first = builds.library(recipe(folder), SM_90)
    assert "building tiny for emulated sm_90: tiny.cu" in capsys.readouterr().err
    assert b"12345" in first.read_bytes() and b".loc" in first.read_bytes()
    (folder / "tiny.cu").touch()
    assert builds.library(recipe(folder), SM_90) == first and not capsys.readouterr().err
    (folder / "value.h").write_text("#define VALUE 54321\n")
    assert b"54321" in builds.library(recipe(folder), SM_90).read_bytes()
    assert {path.name for path in folder.iterdir()} == {"tiny.cu", "value.h"}


def test_a_build_error_is_the_compilers_own(folder):
    (folder / "value.h").write_text("")
    with pytest.raises(CannotVerify, match=r'cannot build tiny:\n.*tiny\.cu\(2\): error: identifier "VALUE" is undef'):
        builds.library(recipe(folder), SM_90)


def test_a_missing_source_compiler_or_cache_is_named(folder, monkeypatch):
    with pytest.raises(CannotVerify, match=r"there is no file .*tiny\.cu"):
        builds.library(recipe(folder.parent), SM_90)
    monkeypatch.setenv("FKVERIFY_CACHE_DIR", str(folder / "value.h"))
    with pytest.raises(CannotVerify, match="set FKVERIFY_CACHE_DIR"):
        builds.library(recipe(folder), SM_90)
    monkeypatch.setattr(compilers, "cuda_home", lambda: None)
    with pytest.raises(CannotVerify, match=r"needs nvcc.*\[cuda\]"):
        builds.library(recipe(folder), SM_90)


def test_each_emulated_gpu_gets_its_own_build(folder):
    cpp = pytest.importorskip("tvm_ffi.cpp")
    (folder / "arch.cu").write_text("""
        #include <tvm/ffi/c_api.h>
        __global__ void arch(int* x) {
        #ifdef __CUDA_ARCH__
          *x = __CUDA_ARCH__;
        #endif
        }
        extern "C" int __tvm_ffi_arch(void*, const TVMFFIAny* arguments, int, TVMFFIAny*) {
          arch<<<1, 1>>>(*reinterpret_cast<int**>(arguments[0].v_obj + 1));
          return 0;
        }
    """)
    function, x = cpp.load("arch", cuda_files=[str(folder / "arch.cu")]).arch, torch.zeros(1, dtype=torch.int32)
    for arch, expected in (("sm_80", 800), ("sm_90", 900), ("sm_80", 800)):
        with fkverify.emulate(arch):
            function(x)
        assert x.item() == expected
    with fkverify.emulate("gfx942"), pytest.raises(EmulationUnsupported, match="need an NVIDIA GPU"):
        function(x)


@pytest.mark.parametrize(
    ("given", "gpu", "target"),
    [
        ([], SM_90, "90a"),
        ([], SM_80, "80"),
        (["-arch=sm_80"], SM_90, "80"),
        (["-gencode", "arch=compute_80,code=sm_80", "--generate-code=arch=compute_90a,code=[sm_90a]"], SM_90, "90a"),
        (["-gencode", "arch=compute_80,code=sm_80", "--generate-code=arch=compute_90a,code=[sm_90a]"], SM_100, "80"),
        (["-arch", "native"], SM_100, "100a"),
    ],
)
def test_the_ptx_is_what_that_gpu_would_run(given, gpu, target):
    chosen = flags.for_nvcc([*given, "--use_fast_math", "-Xfatbin", "-compress-all", "-DA=1"], gpu, "x")
    assert chosen[:3] == ["--use_fast_math", "-DA=1", f"-gencode=arch=compute_{target},code=compute_{target}"]


def test_flags_for_another_gpu_choose_it_or_are_refused():
    assert flags.likely_gpu(["-arch=sm_100a"]) == SM_100
    with pytest.raises(EmulationUnsupported, match="for sm_100a, which sm_90 cannot run: give --arch"):
        flags.for_nvcc(["-arch=sm_100a"], SM_90, "x")


def test_a_toolkit_without_the_libraries_headers_is_given_pips(tmp_path, monkeypatch):
    (of_pip := tmp_path / "nvidia/cu13/include").mkdir(parents=True)
    (own := tmp_path / "toolkit/include").mkdir(parents=True)
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setattr(compilers, "nvcc", lambda: tmp_path / "toolkit/bin/nvcc")
    assert flags.of_the_toolkit(is_cuda=True) == ["-isystem", str(of_pip)]
    (own / "cublasLt.h").touch()
    assert not flags.of_the_toolkit(is_cuda=True)


def test_every_handler_exists():
    import pkgutil

    assert all(callable(pkgutil.resolve_name(handler)) for *_, handler in builders.HANDLERS)
    assert callable(pkgutil.resolve_name(builders.RECIPE_IMPORTER))


def test_a_second_build_of_a_module_is_not_taken_for_the_first(tmp_path):
    (source := tmp_path / "twin.cpp").write_text("#include <pybind11/pybind11.h>\nPYBIND11_MODULE(twin, m) {}")
    first, second = (tmp_path / name / "twin.so" for name in ("real", "emulated"))
    include = f"-I{torch_headers.INCLUDE}", f"-I{sysconfig.get_path('include')}"
    with compilers.making(first) as made:
        compilers.run([*compilers.host_compiler(), "-shared", "-fPIC", *include, source, "-o", made], "twin")
    shutil.copytree(first.parent, second.parent)
    assert torch_extensions._import("twin", first, True) is not torch_extensions._import("twin", second, False)
