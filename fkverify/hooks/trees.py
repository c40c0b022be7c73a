"""torch's private means of taking nested arguments apart, with a path for each leaf, and of rebuilding them."""

from __future__ import annotations

from typing import Any

from torch.utils import _pytree

Structure = _pytree.TreeSpec


def flattened(tree: Any) -> tuple[list[tuple[str, Any]], Structure]:
    """Each leaf with its path, and the structure. Paths look like `[0]`, `['k']` and `.field`."""
    leaves, structure = _pytree.tree_flatten_with_path(tree)
    return [(_pytree.keystr(path), leaf) for path, leaf in leaves], structure


def rebuilt(leaves: list[Any], structure: Structure) -> Any:
    return _pytree.tree_unflatten(leaves, structure)
