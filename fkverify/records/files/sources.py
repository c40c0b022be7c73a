"""Finds users' objects from `package.module:name` or `path/file.py:name`, and names them that way."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fkverify.errors import CannotVerify


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CannotVerify(f"cannot read {path}: there is no such file")
    path = path.resolve()
    source = path.read_bytes()
    # The name has a hash of the path and the text, so an edited file is imported again and an unchanged one is not.
    version = hashlib.sha256(os.fsencode(path) + source).hexdigest()[:8]
    name = f"_fkverify_{version}_{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        _make_importable(str(path.parent))  # for the modules beside it
        try:  # not through the loader, whose bytecode cache misses an edit made within the same second
            exec(compile(source, str(path), "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def load(source: str) -> Any:
    where, _, name = source.rpartition(":")
    if not where or not name:
        raise CannotVerify(f"{source!r} must look like package.module:name or path/file.py:name")
    try:
        _make_importable(os.getcwd())
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (CannotVerify, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise CannotVerify(f"cannot import {where}: {type(error).__name__}: {error}") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise CannotVerify(f"{where} has no {name!r}") from None


def _importable_as(module: str, file: str) -> str:
    return module if "site-packages" in file or module.startswith("fkverify.") else os.path.relpath(file)


def global_name(value: object, module: str) -> str:
    """A source for `load`, if the module has the value under some name."""
    names = vars(sys.modules[module]) if module in sys.modules else {}
    found = [name for name, held in names.items() if held is value]
    return f"{_importable_as(module, names['__file__'])}:{found[0]}" if found and names.get("__file__") else ""


def name_of(function: Any) -> tuple[str, str]:
    """A name for reports, and a source that `load` can find it by, which is empty if there is none."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # `Function.apply` is known by its class
        holder, qualified = owner, f"{owner.__qualname__}.{function.__name__}"
    else:  # and so is a callable object
        holder = function if hasattr(function, "__qualname__") else type(function)
        qualified = holder.__qualname__
    module = sys.modules.get(getattr(holder, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    if module is None or file is None:
        return qualified, ""
    where = _importable_as(module.__name__, file)
    name = f"{Path(file).stem if where.endswith('.py') else where}:{qualified.rpartition('<locals>.')[2]}"
    found: Any = module
    for part in qualified.split("."):
        found = getattr(found, part, None)
    if found != function:
        return name, ""
    return name, f"{where}:{qualified}"
