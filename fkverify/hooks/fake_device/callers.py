"""Gives a module's attributes one value for a target's code, and their real one for all other code.

Replacing `torch.zeros` for everybody would not do. Dynamo, TorchScript and others know torch's functions by identity,
in tables that they fill on first use and keep.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from fkverify.hooks.tensors import is_a_targets
from fkverify.hooks.untraced import untraced

# These hand on a device that a target gave them, or ask for a GPU on its behalf.
_SERVING_TARGETS = (
    *("torch.nn.", "torch.amp.", "torch.cuda.amp.", "torch.random", "torch.testing"),
    *("triton.testing", "triton.tools.mxfp"),
)

Wrapper = Callable[[Any], Any]  # from an attribute's present value to what a target gets


def _sees_the_gpu(globals_: dict[str, Any]) -> bool:
    return is_a_targets(globals_) or str(globals_.get("__name__")).startswith(_SERVING_TARGETS)


def _attribute(namespace: dict[str, Any], name: str, wrap: Wrapper) -> property:
    original = namespace[name]

    @untraced
    def read(module: ModuleType) -> Any:
        return wrap(namespace[name]) if _sees_the_gpu(sys._getframe(1).f_globals) else namespace[name]

    def write(module: ModuleType, value: Any) -> None:
        """A test that patches the attribute puts back what it read, which is the wrapped value."""
        namespace[name] = original if value is wrap(original) else value

    return property(read, write, lambda module: namespace.pop(name))


@contextlib.contextmanager
def wrapped(module: ModuleType, wrappers: Mapping[str, Wrapper]) -> Iterator[None]:
    """Targets get these attributes through their wrappers. Names that this release of the module lacks are left out."""
    namespace, plain = vars(module), type(module)
    attributes = {name: _attribute(namespace, name, wrap) for name, wrap in wrappers.items() if name in namespace}
    module.__class__ = type(plain.__name__, (plain,), attributes)
    try:
        yield
    finally:
        module.__class__ = plain


def replaced(module: ModuleType, values: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Targets get these values, unless someone has patched the attribute meanwhile."""

    def instead_of(original: Any, value: Any) -> Wrapper:
        return lambda present: value if present is original else present

    return wrapped(module, {name: instead_of(vars(module).get(name), value) for name, value in values.items()})
