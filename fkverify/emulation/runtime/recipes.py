"""What to compile and link for a CUDA C++ library, whichever tool would have built it."""

from __future__ import annotations

import ast
import json
import linecache
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fkverify.emulation.core import cache
from fkverify.emulation.runtime import compilers
from fkverify.errors import CannotVerify
from fkverify.records.files import disk


@dataclass(frozen=True)
class TranslationUnit:
    source: str
    flags: tuple[str, ...]  # for nvcc if it is CUDA, and else for the host's compiler

    @property
    def is_cuda(self) -> bool:
        return is_cuda(self.source)


@dataclass(frozen=True)
class BuildRecipe:
    name: str
    units: tuple[TranslationUnit, ...]
    link_flags: tuple[str, ...] = ()
    uses_torch: bool = False
    folder: str = field(default_factory=os.getcwd)  # in which relative paths start

    def save(self, path: Path) -> None:
        disk.write_text(path, json.dumps(asdict(self), indent=1))

    @classmethod
    def read(cls, path: Path) -> BuildRecipe:
        try:
            saved = disk.read_json(path)
            units = tuple(TranslationUnit(unit["source"], tuple(unit["flags"])) for unit in saved["units"])
            return cls(**saved | {"units": units, "link_flags": tuple(saved["link_flags"])})
        except (KeyError, TypeError):
            raise CannotVerify(f"{path} is damaged: build the extension again with `fkverify run`") from None

    def parameter_names(self, function: str) -> list[str]:
        """An exported function's parameters, as far as a plain reading of the library's sources tells."""
        text = "\n".join(Path(self.folder, unit.source).read_text(errors="replace") for unit in self.units)
        exported = re.search(rf'(?:def\("{function}"|EXPORT_TYPED_FUNC\({function}),\s*&?([\w:]+)\s*[,)]', text)
        own_name = exported[1].rpartition(":")[2] if exported else function
        declared = re.search(rf"[\w>&*]\s+{own_name}\s*\(([^()]*\w[\s&*]+\w[^()]*)\)\s*[{{;]", text)
        parameters = re.sub(r"<.*?>+|//.*|/\*.*?\*/|=[^,]*", "", declared[1]).split(",") if declared else []
        return [re.split(r"\W+", parameter.strip())[-1] for parameter in parameters]


def is_cuda(source: str | Path) -> bool:
    return Path(source).suffix in (".cu", ".cuh")


def units(sources: Iterable[str], host_flags: Sequence[str], cuda_flags: Sequence[str]) -> tuple[TranslationUnit, ...]:
    return tuple(TranslationUnit(each, tuple(cuda_flags if is_cuda(each) else host_flags)) for each in sources)


def _literals_of_callers() -> Iterator[tuple[str, str, int]]:
    """The strings in the callers' files whose lines are those of the file, each with that file and its first line."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    for file in dict.fromkeys(frame.f_code.co_filename for frame in frames):
        if "__global__" in (text := "".join(linecache.getlines(file))):
            for node in ast.walk(ast.parse(text)):
                is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
                if is_text and (lines := node.value.count("\n")) and lines == node.end_lineno - node.lineno:  # type: ignore[attr-defined]
                    yield node.value, os.path.abspath(file), node.lineno  # type: ignore[attr-defined]


def kept(name: str, text: str) -> str:
    """The path of a lasting file with this text."""
    if not (path := cache.folder("sources", cache.digest(text), name)).exists():
        with compilers.making(path) as made:
            made.write_text(text)
    return str(path)


def kept_inline_source(source: str) -> str:
    """A lasting copy of a file that was written from a program's strings.

    Its lines are marked as those of the Python file that has the strings, so that messages name these.
    """
    text = Path(source).read_text(errors="replace")
    found = {value: (file, line) for value, file, line in _literals_of_callers() if f"\n{value}\n" in f"\n{text}\n"}
    path = cache.folder("sources", cache.digest(text, found), Path(source).name)
    if not path.exists():
        for value, (file, line) in found.items():
            text = f"\n{text}\n".replace(f"\n{value}\n", f"\n#line {line} {json.dumps(file)}\n{value}\n#line\n")[1:-1]
        lines = enumerate(text.split("\n"), start=2)
        marked = (f"#line {after} {json.dumps(str(path))}" if line == "#line" else line for after, line in lines)
        with compilers.making(path) as made:
            made.write_text("\n".join(marked) + "\n")
    return str(path)
