"""A patch for a module that is imported later."""

import importlib
import sys
from unittest import mock

from fkverify.hooks import importing


def test_a_module_is_patched_whether_it_comes_in_the_block_or_before_it_and_only_meanwhile(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("VALUE = 'own'")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    for _ in range(2):
        with importing.once_imported("imported_late", lambda module: mock.patch.object(module, "VALUE", "patched")):
            assert importlib.import_module("imported_late").VALUE == "patched"
        assert sys.modules["imported_late"].VALUE == "own" and sys.meta_path == finders
    del sys.modules["imported_late"]
