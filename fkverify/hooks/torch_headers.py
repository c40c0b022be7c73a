"""Headers that take the place of some of torch's in a build for emulation. They are made from the installed ones.

One set makes the CPU's tensors say that they are CUDA's, to the extension's own code. Another leaves out the parts
of torch that a source does not name, which are most of the time that it takes to compile.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import torch

from fkverify.errors import EmulationUnsupported

INCLUDE = Path(torch.__file__).with_name("include")
FOLDERS = (INCLUDE, INCLUDE / "torch/csrc/api/include")
CALLING_CUDA = (
    *(f"c10/cuda/CUDA{name}.h" for name in ("Stream", "Guard", "Exception", "Functions", "CachingAllocator")),
    *(f"ATen/cuda/{name}.h" for name in ("CUDAContext", "CUDAContextLight", "Exceptions", "CUDAEvent")),
)

_DECLARED = 'extern "C" int fkverify_is_emulating;\nextern "C" const char* fkverify_fkverifyNamespace(const char*);\n'
_POSES = "(fkverify_is_emulating && type_ == DeviceType::CPU)"
_MEANS_THE_CPU = "fkverify_is_emulating && type == DeviceType::CUDA"
# A `Device` always holds the CPU, which is what torch's libraries read. Its inline methods say otherwise.
# `is_cpu()` stays true as well, since a tensor that the program keeps on the host is no different.
_EDITS = {
    "c10/core/Device.h": {
        r": type_\(type\), index_\(index\) \{": (
            f": type_({_MEANS_THE_CPU} ? DeviceType::CPU : type), index_({_MEANS_THE_CPU} ? -1 : index) {{"
        ),
        r"(Device\(const std::string& (\w+)\));": (
            r'\1 : Device(\2 == "cpu" ? DeviceType::CPU : \2 == "meta" ? DeviceType::Meta : DeviceType::CUDA) {}'
        ),
        r"return type_;": f"return {_POSES} ? DeviceType::CUDA : type_;",
        r"return index_;": f"return {_POSES} ? 0 : index_;",
        r"return type_ == DeviceType::CUDA;": "return type() == DeviceType::CUDA;",
    },
    "c10/core/TensorImpl.h": {r"device_opt_->type\(\) == kCPU": "device_opt_->is_cpu()"},
    "c10/core/impl/DeviceGuardImplInterface.h": {
        r"getDeviceGuardImpl\(DeviceType type\) \{": rf"\g<0> if ({_MEANS_THE_CPU}) type = DeviceType::CPU;"
    },
    "ATen/core/DeprecatedTypeProperties.h": {
        r"backendToDeviceType\(backend_\) == kCUDA": "Device(backendToDeviceType(backend_)).is_cuda()"
    },
    # A second build of an extension registers its ops under another namespace.
    "torch/library.h": {r"(?<=\s)(C10_STRINGIZE\(ns\)|#ns),": r"fkverify_fkverifyNamespace(\1),"},
}

_ALL_OF_TORCH = (
    *(f"torch/{name}.h" for name in ("extension", "all", "torch", "types", "python")),
    *(f"ATen/{name}.h" for name in ("ATen", "Functions", "NativeFunctions")),
)
_ALWAYS = (
    *("algorithm", "cfloat", "cmath", "iostream", "map", "vector"),
    *("ATen/core/Tensor.h", "ATen/core/grad_mode.h", "ATen/DeviceGuard.h", "ATen/Dispatch.h"),
    *("ATen/TracerMode.h", "ATen/core/Generator.h", "ATen/core/Reduction.h"),
)
_WHERE_NAMED = {
    r"PYBIND11_MODULE|pybind11|\bpy::": ("torch/csrc/utils/pybind.h", "torch/csrc/Exceptions.h"),
    r"TORCH_LIBRARY|torch::Library": ("torch/library.h",),
    r"autograd": ("torch/autograd.h",),
    r"\bindexing\b|\.index(_put_)?\(": ("ATen/TensorIndexing.h",),
    r"<<\s*\w*[tT]ensor|Formatting": ("ATen/core/Formatting.h",),
    r"TensorArg|check(All|Dim|Size|Contiguous|Scalar)": ("ATen/TensorUtils.h",),
    r"globalContext": ("ATen/Context.h",),
    # Without it, `torch::empty` and its kin are ATen's, which differ in these alone.
    r"requires_grad|torch::(tensor|from_blob)\b": ("torch/csrc/autograd/generated/variable_factories.h",),
}
_INCLUDE_LINE = re.compile(r"^#include <(.*)>.*$", re.M)


def posing_as_cuda() -> dict[str, str]:
    """The text of each header, by its name."""
    headers = {}
    for name, edits in _EDITS.items():
        text = (INCLUDE / name).read_text()
        for pattern, replacement in edits.items():
            text, count = re.subn(pattern, replacement, text)
            if not count:
                raise EmulationUnsupported(
                    f"emulation cannot build CUDA C++ with the {name} of torch {torch.__version__}"
                )
        headers[name] = _DECLARED + text
    return headers


def _included(names: Iterable[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in names)


def _without_includes(path: Path) -> str:
    """A header's text without its includes, but for those of single ops."""
    return _INCLUDE_LINE.sub(lambda line: line[0] if line[1].startswith("ATen/ops/") else "", path.read_text())


def only_what_is_named(code: str) -> dict[str, str]:
    """Headers that declare what `code` names of torch, and perhaps too little. They need AT_PER_OPERATOR_HEADERS."""
    is_unqualified = re.search(r"using namespace (at|torch)\s*;|namespace (at|torch)\b", code)
    words = set(re.findall(r"\b(\w+)\(" if is_unqualified else r"\b(?:at|torch)::(\w+)", code)) | {"empty_like"}
    ops = {f"ATen/ops/{word.removesuffix('_outf').removesuffix('_out').rstrip('_')}.h" for word in words}
    # An op's own header would bring in much that it does not need.
    headers = {name: _without_includes(INCLUDE / name) for name in sorted(ops) if (INCLUDE / name).exists()}
    headers.pop("ATen/ops/from_blob.h", None)
    named = [name for pattern, names in _WHERE_NAMED.items() if re.search(pattern, code) for name in names]
    whole = _included([*_ALWAYS, *headers, "ATen/TensorOperators.h"]) + _without_includes(FOLDERS[1] / "torch/types.h")
    whole += "namespace torch { using NoGradGuard = at::NoGradGuard; }\n" + _included(named)
    return {
        **headers,
        "fkverify_torch.h": f"#pragma once\n{whole}",
        **dict.fromkeys(_ALL_OF_TORCH, _included(["fkverify_torch.h"])),
    }
