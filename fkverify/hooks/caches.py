"""Keeps a fake GPU's answers from outliving it in a library's `functools` caches, and leaves the library's own there.

A library that was imported with no GPU has cached that, and has built its tables of configurations to match. To clear
the cache would make it ask again, get another answer, and disagree with itself. So only new entries are removed.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterator
from typing import Any

# These keep no fake answer, so their caches and modules are left alone.
NOT_TARGETS = {"torch", "triton", "fkverify", "sympy", "numpy", "hypothesis", "_pytest", *sys.stdlib_module_names}


def _caches() -> Iterator[Any]:
    """The targets' `lru_cache`s. It is slow, since only the garbage collector knows them."""
    for each in gc.get_referrers(functools._lru_cache_wrapper):
        is_cache = type(each) is functools._lru_cache_wrapper
        if is_cache and str(getattr(each, "__module__", "")).partition(".")[0] not in NOT_TARGETS:
            yield each


def _entries(cache: Any) -> dict[Any, Any]:
    """The dict behind it. CPython shows a cache's results to the collector first, then this, then its attributes."""
    dicts = [each for each in gc.get_referents(cache) if type(each) is dict and each is not vars(cache)]
    return dicts[-1]


class CachedAnswers:
    """What every library's caches hold at one moment."""

    def __init__(self) -> None:
        self._held = {cache: dict(_entries(cache)) for cache in _caches() if cache.cache_info().currsize}

    def hide(self) -> None:
        """Empties the caches until `restore`. One of limited size stays empty: its entries cannot be put back."""
        for cache in list(self._held):
            cache.cache_clear()
            if cache.cache_info().maxsize is not None:
                del self._held[cache]

    def restore(self) -> None:
        """Takes out all that was cached since."""
        for cache in _caches():
            if (held := self._held.get(cache)) is None:
                cache.cache_clear()
                continue
            entries = _entries(cache)
            for key in entries.keys() - held.keys():
                del entries[key]
            if cache.cache_info().maxsize is None:
                entries.update(held)
