"""The folder of everything that is built for emulation. Nothing that is built for a real GPU is kept there."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path


def folder(*parts: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fkverify")
    return Path(os.environ.get("FKVERIFY_CACHE_DIR") or usual, *parts).expanduser().absolute()


def digest(*contents: object) -> str:
    """A name for what is made of these: bytes, or values whose `repr` says all about them."""
    parts = (hashlib.sha256(each if isinstance(each, bytes) else repr(each).encode()).digest() for each in contents)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:24]
