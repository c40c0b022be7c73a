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
# To parse a library's thousands of files would take longer than many of its tests. A body ends where the text returns
# to the indentation of its `def`, but for the bracket that closes the parameters.
_PYTHON_KERNEL = re.compile(
    rf"(?m)^(?P<indent>[ \t]*)@(?:{_DECORATOR.pattern})\b(?s:.*?)^(?P=indent)def (?P<name>\w+).*\n"
    r"(?P<body>(?:(?P=indent)[ \t)].*\n?|[ \t]*(?:#.*)?\n)*)"
)
_CUDA_KERNEL = re.compile(
    r"__global__\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(?P<name>\w+)"
)
_CALLED = re.compile(r"(?<![\w.])(\w+)\(")
_RETURNS_A_VALUE = re.compile(r"(?m)^\s*return[ \t]+[^\s#]")
_LEAVING_NO_TRACE = {"static_assert", "static_print", "multiple_of", "max_contiguous", "to", "cast", "zeros", "full"}
_CUDA_SUFFIXES = (".cu", ".cuh")
_NOT_THE_PROJECTS = {"build", "dist", "node_modules", "site-packages", "third_party", "__pycache__"}


def _definitions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    """The kernels that are defined under a node. It visits statements alone, which is much quicker than `ast.walk`."""
    for statement in (*getattr(node, "body", ()), *getattr(node, "orelse", ())):
        decorators = (getattr(each, "func", each) for each in getattr(statement, "decorator_list", ()))
        if isinstance(statement, ast.FunctionDef) and any(
            _DECORATOR.fullmatch(ast.unparse(each)) for each in decorators
        ):
            yield statement
        else:
            yield from _definitions(statement)


def _text_of(file: Path) -> str:
    """A file's text, which is empty if it cannot be read, as a dangling link cannot."""
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")
    return ""


def _compiled_functions(file: str) -> list[ast.FunctionDef]:
    with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return list(_definitions(ast.parse(Path(file).read_bytes())))
    return []


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and name not in _NOT_THE_PROJECTS and not Path(parent, name, "pyvenv.cfg").exists()
        )
        yield from (Path(parent, name) for name in sorted(names) if name.endswith((".py", *_CUDA_SUFFIXES)))


@cache
def _outermost_package(folder: Path) -> Path | None:
    above = _outermost_package(folder.parent) if folder != folder.parent else None
    return above or (folder if (folder / "__init__.py").is_file() else None)


def package_of(file: Path) -> Path | None:
    """The folder of the top-level package that holds a file."""
    return _outermost_package(file.absolute().parent)


def _folders(launched: Collection[KernelId]) -> list[Path]:
    """The working directory if the kernels are in it, and any package elsewhere that has one."""
    files, here = {Path(kernel.source.rpartition(":")[0]).resolve() for kernel in launched}, Path.cwd()
    elsewhere = {package_of(file) for file in files if not file.is_relative_to(here) or "site-packages" in file.parts}
    is_a_project = here != Path.home() and here != here.parent and any(file.is_relative_to(here) for file in files)
    return [*([here] if is_a_project else []), *sorted(each for each in elsewhere if each and each.name != "torch")]


def never_launched(launched: Collection[KernelId], lines: Collection[tuple[str, int]]) -> list[KernelId]:
    """A function that returns a value, or that another compiled function names, is a helper and no kernel.

    A CuTe DSL kernel is named after the function that launches it, so it is known by the `lines` that ran.
    """
    defined, helpers, ran = list[KernelId](), set[str](), defaultdict(list)
    for path, number in lines:
        ran[os.path.abspath(path)].append(number)
    files = defaultdict(set)  # by each word of a launched kernel's name, which may be qualified
    for kernel in launched:
        for word in re.findall(r"\w+", kernel.name):
            files[word].add(Path(kernel.source.rpartition(":")[0]).resolve())
    for file in (file for folder in _folders(launched) for file in _files(folder)):
        is_cuda, text = file.suffix in _CUDA_SUFFIXES, _text_of(file)
        for match in (_CUDA_KERNEL if is_cuda else _PYTHON_KERNEL).finditer(text):
            name, body = match["name"], "" if is_cuda else match["body"]
            helpers.update(() if ".launch(" in body else _CALLED.findall(body))
            has_run = name in files and (is_cuda or file.resolve() in files[name])  # C++ is built from a copy
            if not has_run and not _RETURNS_A_VALUE.search(body):
                first = text.count("\n", 0, match.start("name")) + 1
                if not any(first < number <= first + body.count("\n") for number in ran.get(str(file), ())):
                    defined.append(KernelId(name, f"{file}:{first}"))
    return [kernel for kernel in defined if kernel.name not in helpers]


def _computes(statements: list[ast.stmt]) -> bool:
    """A branch that only names a value or a constant leaves no operation behind, whether it is taken or not."""
    nodes = [node for each in statements if "constexpr" not in ast.unparse(each) for node in ast.walk(each)]
    return any(
        isinstance(node, ast.AugAssign)
        or (isinstance(node, ast.Call) and getattr(node.func, "attr", "") not in _LEAVING_NO_TRACE)
        for node in nodes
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
    """The branches of which no line ran, in functions of which some line did, by file and function."""
    by_file = defaultdict(set)
    for file, line in lines:
        by_file[file].add(line)
    own = {file: ran for file, ran in sorted(by_file.items()) if (package_of(Path(file)) or Path()).name != "triton"}
    found = {
        (file, each.name): list(_branches_not_taken(each, ran))
        for file, ran in own.items()
        for each in _compiled_functions(file)
    }
    return {key: branches for key, branches in found.items() if branches}
