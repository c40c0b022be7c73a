"""Turns the flags of a build for a GPU into those of one for emulation. All that bears on the kernels' PTX stays."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from fkverify.emulation.runtime import compilers
from fkverify.errors import EmulationUnsupported
from fkverify.hooks.architecture import ARCHITECTURES, DEFAULT, Architecture

_NAMING_A_GPU = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
# Those that say how the binary is packed, how many threads build it, and where other files go.
_DROPPED_WITH_A_VALUE = (
    *_NAMING_A_GPU,
    *("-Xfatbin", "--fatbin-options", "--compress-mode", "-compress-mode", "--threads", "-t", "--split-compile"),
    *("-rdc", "--relocatable-device-code", "-MF", "--dependency-output", "-o"),
)
_DROPPED = ("-G", "--device-debug", "-dlto", "-dc", "-c", "-MD", "-MMD", "--generate-dependencies-with-compile")
_CUDAS_LIBRARY = re.compile(r"-l(cuda.*|cu(blas|dnn|fft|rand|solver|sparse).*|nccl|c10_cuda|torch_cuda)")
_INCLUDING = ("-I", "-isystem", "--include-path", "-include")


def _options(flags: Iterable[str], with_a_value: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each option's name, its value if it is among `with_a_value`, and its words."""
    words = iter(flags)
    for word in words:
        name, is_joined, value = word.partition("=")
        if name in with_a_value and not is_joined:
            yield name, (value := next(words, "")), [word, value]
        else:
            yield name, value, [word]


def _kept(flags: Iterable[str]) -> list[str]:
    options = _options(flags, (*_DROPPED_WITH_A_VALUE, "-Xcompiler", "-Xptxas"))
    return [word for name, _, words in options if name not in (*_DROPPED, *_DROPPED_WITH_A_VALUE) for word in words]


def _named_targets(flags: Iterable[str]) -> list[tuple[int, str]]:
    """The architectures that the flags name, such as (90, "a")."""
    values = " ".join(value for name, value, _ in _options(flags, _NAMING_A_GPU) if name in _NAMING_A_GPU)
    return sorted({(int(number), kind) for number, kind in re.findall(r"(?:compute|sm)_(\d+)([af]?)", values)})


def _target_on(gpu: Architecture, named: Sequence[tuple[int, str]]) -> str | None:
    """The newest of those that this GPU can run, which is the one that it would."""
    if not named:
        return gpu.compile_target.removeprefix("sm_")
    own = 10 * gpu.capability[0] + gpu.capability[1]
    runs = {"": lambda number: True, "f": lambda number: number // 10 == own // 10, "a": lambda number: number == own}
    fitting = [f"{number}{kind}" for number, kind in named if number <= own and runs[kind](number)]
    return fitting[-1] if fitting else None


def likely_gpu(flags: Iterable[str]) -> Architecture:
    """What to build for before any GPU is emulated."""
    named, others = _named_targets(flags), (gpu for gpu in ARCHITECTURES.values() if not gpu.is_amd)
    return next((gpu for gpu in (DEFAULT, *others) if _target_on(gpu, named)), DEFAULT)


def for_nvcc(flags: Sequence[str], gpu: Architecture, name: str) -> list[str]:
    if not (target := _target_on(gpu, named := _named_targets(flags))):
        listed = ", ".join(f"sm_{number}{kind}" for number, kind in named)
        raise EmulationUnsupported(
            f"the flags of {name} build it for {listed}, which {gpu.name} cannot run: give --arch"
        )
    as_ptx = [f"-gencode=arch=compute_{target},code=compute_{target}", "--no-compress", "-lineinfo"]
    # The host code runs for no time, and optimising it takes long.
    kept = [flag for flag in _kept(flags) if not re.fullmatch(r"-O\d", flag) or "-Xptxas" in flags]
    return [*kept, *as_ptx, "-Xcompiler=-fPIC", "-Wno-deprecated-gpu-targets"]


def for_the_host(flags: Sequence[str]) -> list[str]:
    return [*_kept(flags), "-fPIC", "-O0"]


def for_the_linker(flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if not _CUDAS_LIBRARY.fullmatch(flag)]


def of_the_toolkit(is_cuda: bool) -> list[str]:
    """nvcc finds its own headers."""
    toolkit = compilers.nvcc().parents[1]
    folders = [each for each in compilers.cuda_headers() if not (is_cuda and each.is_relative_to(toolkit))]
    return [flag for folder in folders for flag in ("-isystem", str(folder))]


def include_folders(flags: Iterable[str]) -> Iterator[str]:
    for name, value, words in _options(flags, _INCLUDING):
        if name in _INCLUDING:
            yield value
        elif name.startswith("-I"):
            yield words[0].removeprefix("-I")


def has_relative_paths(flags: Iterable[str]) -> bool:
    return not all(folder.startswith("/") for folder in include_folders(flags))
