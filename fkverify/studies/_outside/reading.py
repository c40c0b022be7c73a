"""Imports a kernel from a library's source without the rest of that library, and may plant a bug in it.

A serving engine needs dozens of packages and a tutorial ends in a benchmark. So a module in the study's folder runs
only the statements that lead to the names taken from it. An installed one is imported as usual.
"""

from __future__ import annotations

import ast
import functools
import importlib
import logging
import math
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from fkverify.errors import CannotVerify
from fkverify.studies._outside.entry import Planted

_log = logging.getLogger(__name__)


def _apart(statement: ast.stmt) -> list[ast.stmt]:
    """An import of several names, as one for each."""
    if not isinstance(statement, ast.ImportFrom):
        return [statement]
    imports = (ast.ImportFrom(statement.module, [name], statement.level) for name in statement.names)
    return [ast.copy_location(one, statement) for one in imports]


def _bound(node: ast.AST) -> Iterator[str]:
    """The globals that a statement sets or changes."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield next(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _globals_read(statement: ast.stmt) -> list[str]:
    parts = list(ast.walk(statement))
    read = [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)]
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return read
    local = {part.arg for part in parts if isinstance(part, ast.arg)}
    local |= {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    local -= {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    local -= {part.id for one in statement.decorator_list for part in ast.walk(one) if isinstance(part, ast.Name)}
    return [name for name in read if name not in local]


class _OnDemand(Loader):
    def __init__(self, path: Path) -> None:
        self._path = path
        statements = [part for statement in ast.parse(path.read_bytes()).body for part in _apart(statement)]
        self._binds = {statement: set(_bound(statement)) for statement in statements}
        self._started: set[ast.stmt] = set()

    def exec_module(self, module: ModuleType) -> None:
        self._names = vars(module)
        self._define("__getattr__")
        self._own_getattr = self._names.get("__getattr__")
        self._names["__getattr__"] = self._find

    def _define(self, name: str, line: float = math.inf) -> None:
        """Defines a name as it is at that line, or else as it will be."""
        binding = [statement for statement, bound in self._binds.items() if name in bound]
        for statement in [statement for statement in binding if statement.lineno < line] or binding:
            if statement in self._started:
                continue
            self._started.add(statement)
            for needed in _globals_read(statement):
                try:
                    self._define(needed, statement.lineno)
                except Exception as error:  # it may be needed only on a path that is not taken
                    _log.info("%s lacks %s: %r", self._path, needed, error)
            exec(compile(ast.Module([statement], []), self._path, "exec"), self._names)

    def _find(self, name: str) -> Any:
        self._define(name)
        if name in self._names:
            return self._names[name]
        for statement, bound in self._binds.items() if not name.startswith("_") else ():
            if "*" in bound and isinstance(statement, ast.ImportFrom):
                home = importlib.import_module(
                    "." * statement.level + (statement.module or ""), self._names["__package__"]
                )
                if hasattr(home, name):
                    return getattr(home, name)
        if self._own_getattr:
            return self._own_getattr(name)
        raise AttributeError(f"{self._path} has no {name}")


class _LibraryFinder(MetaPathFinder):
    def __init__(self, library: Path, planted: Planted | None, scratch: Path) -> None:
        self._library, self._planted, self._scratch = library, planted, scratch

    def _with_the_bug(self, path: Path, planted: Planted) -> Path:
        """A copy of a module with the bug, in a file of its own, since Triton reads a kernel's source."""
        if planted.old not in (source := path.read_text(encoding="utf-8")):
            raise CannotVerify(f"{path} is not the version that the study knows: it lacks {planted.old!r}")
        (copy := self._scratch / path.name).write_text(source.replace(planted.old, planted.new), encoding="utf-8")
        return copy

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        planted = self._planted if self._planted and self._planted.module == name else None
        is_outside = name.startswith(self._library.name) and self._library.is_dir()
        if not (planted or is_outside):
            return None
        spec = PathFinder.find_spec(name, path or [str(self._library.parent)])
        if spec and spec.origin and spec.origin.endswith(".py"):
            file = self._with_the_bug(Path(spec.origin), planted) if planted else Path(spec.origin)
            spec.loader = _OnDemand(file) if is_outside else SourceFileLoader(name, str(file))
        return spec


def load(source: str, folder: Path, planted: Planted | None, scratch: Path) -> Any:
    """Imports a kernel. Call it once in a process, since its imports stay changed."""
    module, _, attribute = source.partition(":")
    planted = planted and planted._replace(module=planted.module or module)
    sys.path.append(str(folder))
    sys.meta_path.insert(0, _LibraryFinder(folder / module.partition(".")[0], planted, scratch))
    return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
