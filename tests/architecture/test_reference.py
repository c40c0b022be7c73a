"""docs/reference.md says what the docstrings say."""

import runpy
from pathlib import Path

import pytest

import fkverify

DOCS = Path(__file__).parents[2] / "docs"


def test_the_reference_is_current():
    pytest.importorskip("griffe2md")
    page = runpy.run_path(DOCS / "make_reference.py")["page"]()
    assert page == (DOCS / "reference.md").read_text(), "a public docstring changed: run `make reference`"


def test_every_public_name_has_an_entry():
    page = (DOCS / "reference.md").read_text()
    assert not [name for name in fkverify.__all__ if f"### `{name}`\n" not in page]
