"""Reads the subject of a study of other people's kernels."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from fkverify.errors import CannotVerify, unknown

Studied = TypeVar("Studied")


def folder_and_kernels(
    subject: str | None, kernels: Mapping[str, Studied], subfolder: str, page: str
) -> tuple[Path, list[Studied]]:
    """The folder and the kernels to study.

    `subject` is FOLDER, or FOLDER::WORD,WORD for the kernels that have one of the words in their names. The folder
    must have `subfolder`, and `page` says how to make it.
    """
    folder, _, words = (subject or "").partition("::")
    if not folder or not (Path(folder) / subfolder).is_dir():
        raise CannotVerify(f"this study needs the folder that {page} describes, not {folder or 'none'}")
    if not (chosen := [each for name, each in kernels.items() if any(word in name for word in words.split(","))]):
        raise CannotVerify(unknown("kernel", words, kernels))
    return Path(folder).resolve(), chosen
