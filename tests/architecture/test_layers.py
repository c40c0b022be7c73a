"""The direction of imports, as docs/architecture.md has it. Imports inside functions and for types count too."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from fkverify import ops

ROOT = Path(__file__).parents[2]
LAYERS = [
    ("_version", "errors", "work", "kernels", "references"),
    ("records",),
    ("reporting", "hooks"),
    ("numerics",),
    ("emulation",),
    ("declaring",),
    ("ops", "targets"),
    ("generating",),
    ("running",),
    ("analysis",),
    ("checking",),
    ("studies",),
    ("",),  # the names that `import fkverify` gives
    ("cli",),
    ("pytest_plugin", "properties", "__main__"),
]
LAYER = {package: number for number, packages in enumerate(LAYERS) for package in packages}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder, _, names in os.walk(ROOT / "fkverify", followlinks=True)
    for path in (Path(folder, name) for name in names if name.endswith(".py"))
}


def package(module):
    return f"{module}.".split(".")[1]


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                is_module = name in MODULES or not name.startswith("fkverify.")
                yield name if is_module else node.module


@cache
def imports(module):
    return set(imported(MODULES[module].read_text()))


def own_imports(module):
    return {name for name in imports(module) if name.partition(".")[0] == "fkverify"}


def upward(module, names):
    return [
        name for name in names if package(name) != package(module) and LAYER[package(name)] >= LAYER[package(module)]
    ]


def test_every_package_has_a_layer_and_few_modules_lie_loose():
    assert {package(module) for module in MODULES} == set(LAYER)
    assert len(list((ROOT / "fkverify").glob("*.py"))) <= 10
    assert (
        len({path.parent for path in (ROOT / "fkverify").glob("*/__init__.py") if not path.parent.is_symlink()}) <= 14
    )


def test_no_import_runs_upward():
    assert not {(module, name) for module in MODULES for name in own_imports(module) if name not in MODULES}
    assert not {(module, name) for module in MODULES for name in upward(module, own_imports(module))}


@pytest.mark.parametrize(
    "line", ["import fkverify", "from fkverify import ops", "def f(): import fkverify.emulation.ir.ttir"]
)
def test_an_upward_import_would_be_seen(line):
    assert upward("fkverify.records.runs", imported(line))


def loaded_by(module):
    """Its imports and their packages, whose `__init__.py` runs first. Its own packages are loaded already."""
    packages = {each for name in own_imports(module) for each in MODULES if name.startswith(f"{each}.")}
    return own_imports(module) - {module} | {each for each in packages if not f"{module}.".startswith(f"{each}.")}


def test_no_import_runs_in_a_circle():
    order = graphlib.TopologicalSorter({module: loaded_by(module) for module in MODULES})
    assert set(order.static_order()) == set(MODULES)


@pytest.mark.parametrize(
    ("name", "libraries"),
    [
        ("kernels", {"torch", "triton", "cutlass", "cuda", "tvm_ffi", "transformers"}),
        ("references", {"torch", "mpmath"}),
    ],
)
def test_kernels_and_references_stand_alone(name, libraries):
    used = {each.partition(".")[0] for module in MODULES if package(module) == name for each in imports(module)}
    assert used - sys.stdlib_module_names <= {*libraries, "fkverify"}


def test_the_core_knows_no_op_and_none_of_our_kernels():
    specific = (
        "fkverify.kernels",
        *(f"fkverify.{home}.{name}" for home in ("ops", "references") for name in ops.NAMES),
    )
    knowing = {package(module) for module in MODULES if any(name.startswith(specific) for name in imports(module))}
    assert knowing <= {"kernels", "references", "ops", "targets", "studies", "properties"}


PRIVATE = re.compile(r"(torch|triton)(\.\w+)*\._(?!_)|triton\.(runtime|compiler|backends|knobs)\b")


def private_interfaces(source):
    attributes = (ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return {name for name in (*imported(source), *attributes) if PRIVATE.match(name)}


def test_private_interfaces_are_used_in_hooks_alone():
    """The kernels may import nothing of the verifier, so they keep their own few."""
    outside = (module for module in MODULES if package(module) not in ("hooks", "kernels"))
    assert not {(module, name) for module in outside for name in private_interfaces(MODULES[module].read_text())}
    assert private_interfaces("torch.cuda._sleep(1)") and private_interfaces("from torch.utils import _pytree")


def test_the_plugin_the_commands_and_the_gate_load_no_torch():
    code = "import sys, fkverify.pytest_plugin, fkverify.cli.commands, fkverify.reporting.render"
    subprocess.run(
        [
            sys.executable,
            "-c",
            f"{code}, fkverify.cli.plugin.results; assert not {{'torch', 'triton'}} & set(sys.modules)",
        ],
        cwd=ROOT,
        check=True,
    )


def test_the_tests_mirror_the_packages():
    folders = {path.relative_to(ROOT / "tests").parts[0] for path in (ROOT / "tests").rglob("test_*.py")}
    assert folders - set(LAYER) == {"architecture", "end_to_end"}
