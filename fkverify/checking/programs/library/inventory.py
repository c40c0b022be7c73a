"""What a library has that its tests did not reach: kernels that were never launched, and lines that never ran.

Both are read from the source, so they include modules that no test imported.
"""

from __future__ import annotations

import ast
import contextlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from fkverify.checking.programs.report import KernelId

_DECORATOR = re.compile(r"(triton\.|gluon\.)?jit|(cute|ct)\.kernel")
_MAY_HAVE_ONE = re.compile(rb"(?m)^\s*@(triton\.|gluon\.|cute\.|ct\.)?(jit|kernel)\b")
_CUDA_KERNEL = re.compile(
    r"__global__\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(\w+)"
)
_CUDA_SUFFIXES = (".cu", ".cuh")
_NOT_THE_PROJECTS = {"build", "dist", "node_modules", "site-packages", "third_party", "__pycache__"}


@cache
def _functions(file: str) -> list[ast.FunctionDef]:
    """Those that are compiled for a GPU."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        if _MAY_HAVE_ONE.search(source := Path(file).read_bytes()):
            functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
            return [
                function
                for function in functions
                if any(
                    _DECORATOR.fullmatch(ast.unparse(getattr(each, "func", each))) for each in function.decorator_list
                )
            ]
    return []


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and name not in _NOT_THE_PROJECTS and not Path(parent, name, "pyvenv.cfg").exists()
        )
        yield from (Path(parent, name) for name in sorted(names) if name.endswith((".py", *_CUDA_SUFFIXES)))


def package_of(file: Path) -> Path | None:
    """The folder of the top-level package that holds a file."""
    packages = [folder for folder in file.parents if (folder / "__init__.py").is_file()]
    return packages[-1] if packages else None


def _folders(launched: Collection[KernelId]) -> list[Path]:
    """The working directory if the kernels are in it, and any package elsewhere that has one."""
    files, here = {Path(kernel.source.rpartition(":")[0]).resolve() for kernel in launched}, Path.cwd()
    elsewhere = {package_of(file) for file in files if not file.is_relative_to(here) or "site-packages" in file.parts}
    is_a_project = here != Path.home() and here != here.parent and any(file.is_relative_to(here) for file in files)
    return [*([here] if is_a_project else []), *sorted(each for each in elsewhere if each and each.name != "torch")]


def _is_launchable(function: ast.FunctionDef) -> bool:
    return not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))


def never_launched(launched: Collection[KernelId]) -> list[KernelId]:
    """A function that returns a value, or that another compiled function names, is a helper and no kernel."""
    defined, helpers = list[KernelId](), set[str]()
    ran = {(kernel.name, Path(kernel.source.rpartition(":")[0]).resolve()) for kernel in launched}
    names = {part for kernel in launched for part in re.findall(r"\w+", kernel.name)}
    for file in (file for folder in _folders(launched) for file in _files(folder)):
        if file.suffix in _CUDA_SUFFIXES:
            text = file.read_text(errors="replace")
            found = (match for match in _CUDA_KERNEL.finditer(text) if match[1] not in names)
            defined += [KernelId(match[1], f"{file}:{text.count(chr(10), 0, match.start()) + 1}") for match in found]
            continue
        here = {part for name, home in ran if home == file.resolve() for part in re.findall(r"\w+", name)}
        for function in _functions(str(file)):
            helpers |= {
                getattr(node.func, "id", getattr(node.func, "attr", ""))
                for node in ast.walk(function)
                if isinstance(node, ast.Call)
            }
            if _is_launchable(function) and function.name not in here:
                defined.append(KernelId(function.name, f"{file}:{function.lineno}"))
    return [kernel for kernel in defined if kernel.name not in helpers]


def _computes(statements: list[ast.stmt]) -> bool:
    """A branch that only names a value or a constant leaves no operation behind, whether it is taken or not."""
    nodes = [node for each in statements if "constexpr" not in ast.unparse(each) for node in ast.walk(each)]
    return any(
        isinstance(node, ast.AugAssign) or (isinstance(node, ast.Call) and not _is_a_hint(node)) for node in nodes
    )


def _is_a_hint(call: ast.Call) -> bool:
    return getattr(call.func, "attr", "") in (
        "static_assert",
        "static_print",
        "to",
        "multiple_of",
        "max_contiguous",
        "zeros",
        "full",
        "cast",
    )


def _branches_not_taken(node: ast.AST, ran: Collection[int]) -> Iterator[range]:
    for statements in (getattr(node, "body", []), getattr(node, "orelse", [])):
        lines = range(statements[0].lineno, statements[-1].end_lineno + 1) if statements else range(0)
        if any(line in ran for line in lines):
            for statement in statements:
                yield from _branches_not_taken(statement, ran)
        elif not isinstance(node, ast.FunctionDef) and _computes(statements):
            yield lines


def never_ran(lines: Collection[tuple[str, int]]) -> dict[tuple[str, str], list[range]]:
    """By file and function: the branches of which no line ran, in functions of which some line did."""
    by_file = defaultdict(set)
    for file, line in lines:
        by_file[file].add(line)
    own = {file: ran for file, ran in sorted(by_file.items()) if (package_of(Path(file)) or Path()).name != "triton"}
    found = {
        (file, each.name): list(_branches_not_taken(each, ran))
        for file, ran in own.items()
        for each in _functions(file)
    }
    return {key: branches for key, branches in found.items() if branches}
