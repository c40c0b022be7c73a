"""Writes reference.md from the docstrings of the public names, with griffe2md. `make reference` runs it."""

import re
import textwrap
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"
_HEAD = """\
# Reference

These are the public names, as their docstrings describe them. `make reference` writes this page, so change a docstring
and not the page. The [tutorial](tutorial.md) shows them in use, and `fkverify COMMAND --help` describes a command.
"""
_OPTIONS: griffe2md.ConfigDict = {
    "heading_level": 3,
    "line_length": 1000,  # `_wrapped` breaks the lines, so that they do not depend on whether Black is installed
    "show_bases": False,
    "show_if_no_docstring": False,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "summary": False,
    # The methods that the verifier itself calls, and torch's.
    "filters": ["!^_", "!^(bind|plain|source|cases_by_device|cases_to_replay|add_row|add_gap|forward)$"],
}
_TYPE_OF_A_PARAMETER = re.compile(r" \(<code>.*?</code>\)")
_LINK_TO_A_PATH = re.compile(r"\[([^\]\[]+)\]\(#[\w.]+\)")  # this page has no such headings
_SIGNATURE = re.compile(r"(?<=```python\n).*")


def _wrapped(signature: re.Match[str]) -> str:
    return textwrap.fill(signature[0], width=110, subsequent_indent="    ")


def _section(module: griffe.Module) -> str:
    names = sorted(map(str, module.exports or ()), key=str.lower)
    entries = (griffe2md.render_object_docs(module[name], _OPTIONS, format_md=True) for name in names)
    return "\n".join([f"## `{module.path}`\n", *entries])


def page() -> str:
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "kernels"], docstring_parser="google")
    package, kernels = loader.load("fkverify"), griffe.Module("kernels")
    package.set_member("kernels", kernels)  # griffe passes over a folder that has no __init__.py
    for file in sorted(ROOT.glob("kernels/*/__init__.py")):
        kernels.set_member(file.parent.name, loader.load(file.parent.name))
    text = "\n".join([_HEAD, *map(_section, [package, *kernels.members.values()])])
    return _SIGNATURE.sub(_wrapped, _LINK_TO_A_PATH.sub(r"\1", _TYPE_OF_A_PARAMETER.sub("", text)))


if __name__ == "__main__":
    PAGE.write_text(page())
