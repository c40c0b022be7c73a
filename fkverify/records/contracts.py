"""What a kernel promises its callers, beyond its values."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fkverify.errors import CannotVerify, unknown

PROMISES = ("strided", "deterministic", "empty")


@dataclass(frozen=True)
class Contract:
    """For `strided`, `deterministic` and `empty`: True is a promise, and a breach is a finding. False is not tried.

    None leaves it unsaid, which `check` takes for a promise, and for which `compare` gives one warning. `in_place`
    names the arguments that the kernel may overwrite. `keep` names tensors whose values must not be varied.
    `approximates` is the relative error of a deliberate approximation, by which the `logic` test is widened.
    """

    strided: bool | None = None
    in_place: Sequence[str] | None = None
    deterministic: bool | None = None
    empty: bool | None = None
    keep: Sequence[str] = ()
    approximates: float = 0.0

    def __post_init__(self) -> None:
        for name in PROMISES:
            if not isinstance(getattr(self, name), bool | None):
                raise CannotVerify(f"a contract's {name} must be True, False or None, not {getattr(self, name)!r}")
        is_number = isinstance(self.approximates, int | float) and not isinstance(self.approximates, bool)
        if not is_number or not 0 <= self.approximates <= 1:
            raise CannotVerify(f"approximates must be a relative error, such as 1e-4, not {self.approximates!r}")
        for name in ("in_place", "keep"):
            given = getattr(self, name)
            names = (given,) if isinstance(given, str) else given
            if names is None and name == "in_place":
                continue
            if not isinstance(names, Collection) or not all(isinstance(one, str) for one in names):
                raise CannotVerify(f'a contract\'s {name} must name arguments, as in ("x",), not {given!r}')
            object.__setattr__(self, name, tuple(names))

    def promising_the_unsaid(self) -> Contract:
        unsaid = {name: True for name in PROMISES if getattr(self, name) is None}
        return replace(self, **unsaid, in_place=self.in_place or ())  # type: ignore[arg-type]

    def require_known(self, tensors: Collection[str]) -> None:
        for given in (*(self.in_place or ()), *self.keep):
            if not any(covers([given], tensor) for tensor in tensors):
                raise CannotVerify(unknown("tensor in the contract", given, tensors))


def covers(names: Collection[str], tensor: str) -> bool:
    """The name of a list or a dict stands for all the tensors in it."""
    return any(tensor == name or tensor.startswith((f"{name}[", f"{name}.")) for name in names)


PROMISING = Contract().promising_the_unsaid()
