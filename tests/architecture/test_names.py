"""One name, one thing: no two classes of the package share a name, with or without a leading underscore."""

import ast
import os
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "fkverify"


def shared_class_names(package):
    places = defaultdict(list)
    for folder, _, names in os.walk(package, followlinks=True):
        for path in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ClassDef):
                    places[node.name.lstrip("_")].append(str(path.relative_to(package)))
    return {name: files for name, files in places.items() if len(files) > 1}


def test_no_two_classes_share_a_name():
    assert not shared_class_names(PACKAGE)


def test_a_shared_name_would_be_seen(tmp_path):
    (tmp_path / "a.py").write_text("class Plan: ...\nclass Row: ...")
    (tmp_path / "b.py").write_text("def f():\n    class _Plan: ...")
    assert shared_class_names(tmp_path) == {"Plan": ["a.py", "b.py"]}
