"""The table `[tool.fkverify]` of a project's pyproject.toml."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fkverify.errors import CannotVerify, unknown
from fkverify.records.contracts import Contract
from fkverify.records.files import codec, disk

_FILE = "pyproject.toml"
_KEYS = ("contract", "pairs", "unverified")
_PAIR_KEYS = ("reference", "contract")


@dataclass(frozen=True)
class Pair:
    """A function of a library and the same in plain PyTorch, each as `sources.load` takes it."""

    kernel: str
    reference: str
    contract: Contract


@dataclass(frozen=True)
class Project:
    file: Path | None = None
    contract: Contract = field(default_factory=Contract)
    pairs: tuple[Pair, ...] = ()
    unverified: tuple[str, ...] = ()  # kernels that may go without a verdict


def _table(value: Any, keys: tuple[str, ...], where: str) -> dict[str, Any]:
    """A TOML table with its keys in lower case, since people type them."""
    table: dict[str, Any] = {}
    for key, item in codec.decode(dict[str, Any], value, where).items():
        if key.lower() not in keys:
            raise CannotVerify(f"{where}: {unknown('key', key, keys)}")
        if key.lower() in table:
            raise CannotVerify(f"{where}: the key {key.lower()!r} is given twice")
        table[key.lower()] = item
    return table


def _contract(value: Any, base: Contract, where: str) -> Contract:
    given = _table(value, tuple(each.name for each in fields(Contract)), where)
    try:
        return replace(base, **given)
    except CannotVerify as error:
        raise CannotVerify(f"{where}: {error}") from None


def _source(text: Any, folder: Path, where: str) -> str:
    """A file is named from the project's folder, wherever the command runs."""
    home, _, name = codec.decode(str, text, where).strip().rpartition(":")
    if not home or not name:
        raise CannotVerify(f'{where}: {text!r} must look like "package.module:name" or "path/file.py:name", in quotes')
    if home.endswith(".py") and folder != Path.cwd():
        home = str(folder / home)
    return f"{home}:{name}"


def _pair(kernel: str, value: Any, base: Contract, folder: Path, where: str) -> Pair:
    kernel, where = _source(kernel, folder, where), f"{where}: {kernel}"
    entry = {"reference": value} if isinstance(value, str) else _table(value, _PAIR_KEYS, where)
    if "reference" not in entry:
        raise CannotVerify(f"{where}: the key 'reference' is missing")
    contract = _contract(entry.get("contract", {}), base, f"{where}: contract")
    return Pair(kernel, _source(entry["reference"], folder, where), contract)


def _under(table: Any, name: str) -> Any:
    """The value of a key in any letter case, or an empty table."""
    return next((value for key, value in table.items() if key.lower() == name), {}) if isinstance(table, dict) else {}


def load(folder: Path | None = None) -> Project:
    """The project's settings, from the nearest pyproject.toml, in the working directory or above it."""
    start = folder or Path.cwd()
    file = next((each / _FILE for each in (start, *start.parents) if (each / _FILE).is_file()), None)
    if file is None:
        return Project()
    where = f"{file}: tool.fkverify"
    table = _table(_under(_under(disk.read_toml(file, keeps_case=True), "tool"), "fkverify"), _KEYS, where)
    contract = _contract(table.get("contract", {}), Contract(), f"{where}: contract")
    given = codec.decode(dict[str, Any], table.get("pairs", {}), f"{where}.pairs")
    pairs = tuple(_pair(kernel, value, contract, file.parent, f"{where}.pairs") for kernel, value in given.items())
    unverified = codec.decode(list[str], table.get("unverified", []), f"{where}: unverified")
    return Project(file, contract, pairs, tuple(unverified))
