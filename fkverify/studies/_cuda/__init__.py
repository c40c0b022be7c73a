"""Other people's kernels in CUDA C++ and CuTe DSL, each with a reference and an example. Their code is outside."""

from __future__ import annotations

from fkverify.studies._cuda import in_cpp, in_cute

KERNELS = {kernel.name: kernel for kernel in (*in_cute.KERNELS, *in_cpp.KERNELS)}
