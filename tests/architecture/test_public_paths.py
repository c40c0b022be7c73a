"""What a release has called public still imports. A path leaves these lists only with a step in the changelog."""

import importlib.util
import re
from pathlib import Path

import pytest

import fkverify

NAMES = {
    "": "CannotVerify Contract Op Run Unsupported assert_no_fp64 assert_ulp audit capture check compare emulate "
    "explain replay sweep ulp_error",
    ".errors": "CannotSave CannotVerify EmulationUnsupported Unsupported",
    ".records.runs": "Run merge",
    ".records.results": "Audited Check Finding Gap Row Swept Worst",
    ".records.text": "findings summary verdict",
    ".records.cases": "Case",
    ".declaring.op": "Op",
    ".declaring.meaning": "Argument Call Meaning Result Role",
    ".declaring.cases": "Axis Cases Draft",
    ".declaring.catalogue": "Catalogue",
    ".declaring.choice": "Choice Extent",
    ".ops": "NAMES load",
    ".targets": "Target load",
    ".kernels.swiglu": "SwiGLU SwiGLUMLP swiglu",
    ".kernels.cross_entropy": "CrossEntropyLoss cross_entropy cross_entropy_and_grad",
    ".kernels.router": "Router is_supported kernel_for route router_logits",
    ".kernels.moe": "MoE gate_up moe",
    ".kernels.transformers": "patch",
    ".references.model": "Piece",
}
MODULES = {
    "declaring": "masking plain regimes derived",
    "declaring.derived": "coverage definition long_cases reference values",
    "references": "cross_entropy moe moe_gradients products route router_logits swiglu",
    "targets": "liger ours ours_audited ours_cute ours_primitives pytorch quack",
    "properties": "subjects",
}


@pytest.mark.parametrize("path", NAMES)
def test_a_public_module_has_its_names(path):
    module = importlib.import_module(f"fkverify{path}")
    assert not [name for name in NAMES[path].split() if not hasattr(module, name)]


@pytest.mark.parametrize("package", MODULES)
def test_the_other_public_modules_are_there(package):
    """Some need a GPU's libraries to import, so they are only looked for."""
    assert not [name for name in MODULES[package].split() if not importlib.util.find_spec(f"fkverify.{package}.{name}")]


def test_every_name_of_the_package_imports():
    assert all(callable(getattr(fkverify, name)) for name in fkverify.__all__)


def test_the_changelog_sends_each_old_path_to_a_module_that_exists():
    table = (Path(__file__).parents[2] / "CHANGELOG.md").read_text().partition("| in 0.1.0 |")[2].partition("\n\n")[0]
    today = re.findall(r"(?:\| |: )`([\w.]+)`(?: \||;)", re.sub(r"(?m)^\|[^|]*", "", table))
    assert len(today) > 50 and not [path for path in today if not importlib.util.find_spec(f"fkverify.{path}")]
