"""A `setup.py` with a `CUDAExtension`, under `fkverify run`. Its source needs no header of torch's."""

import sys

import pytest
import torch

import fkverify
from fkverify.checking.programs import executing
from fkverify.errors import CannotVerify

SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

extension = CUDAExtension("filling._C", ["fill.cu"], define_macros=[("VALUE", "7")])
setup(name="filling", packages=["filling"], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
SOURCE = """
#include <Python.h>
__global__ void fill(float* x) { x[threadIdx.x] = VALUE; }
static PyObject* run(PyObject*, PyObject* address) {
  fill<<<1, 4>>>(static_cast<float*>(PyLong_AsVoidPtr(address)));
  Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"fill", run, METH_O}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""


def test_it_builds_into_the_cache_and_is_imported_from_its_recipe(tmp_path, monkeypatch):
    (tmp_path / "filling").mkdir()
    for name, text in {"setup.py": SETUP, "fill.cu": SOURCE, "filling/__init__.py": ""}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert executing.run("setup.py", ["-q", "build_ext", "--inplace"]).failure is None
    assert not list(tmp_path.rglob("*.so")) and not list(tmp_path.rglob("*.o"))

    monkeypatch.chdir("/")
    monkeypatch.syspath_prepend(tmp_path)
    with fkverify.emulate():
        from filling import _C

        _C.fill((x := torch.zeros(4)).data_ptr())
    assert x.tolist() == [7] * 4

    (tmp_path / "filling" / "_D.fkverify.json").write_text("[]")
    with pytest.raises(CannotVerify, match="is damaged: build the extension again"):
        __import__("filling._D")
    del sys.modules["filling"], sys.modules["filling._C"]
