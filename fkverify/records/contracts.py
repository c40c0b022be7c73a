"""What a kernel promises its callers, beyond its values."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace

from fkverify.errors import CannotVerify, unknown

PROMISES = ("strided", "deterministic", "empty")
SAVED = "saved_tensors"  # for `in_place`: whatever the forward pass saves for the backward pass
_SWITCHES = ("other_sizes", "like_example", "narrow", "batch_invariant")


@dataclass(frozen=True)
class Contract:
    """What a kernel promises its callers, where that is more or less than its reference does.

    Args:
        strided: By default a wrong result on a strided tensor is a finding, and raising declines it. True makes raising
            a finding too, and False leaves such tensors out.
        in_place: The tensors that the kernel may overwrite. Overwriting any other is a finding. The name
            "saved_tensors" allows a backward pass that can run only once.
        deterministic: True promises the same bits in every run, and False leaves that out. By default `compare` warns
            of a breach, and `check` takes it for a promise.
        empty: The same for tensors with no elements.
        keep: The arguments whose values must stay those of the example.
        approximates: The relative error of a deliberate approximation, by which the `logic` test is widened.
        other_sizes: False tries a plain example at its own sizes only.
        like_example: True keeps all values within the sign and range of the example's.
        narrow: True allows an fp32 or fp64 result that is only as accurate as a narrower format.
        huge: By default an offset that wraps at 2**31 is a warning, and a finding if `sizes` reach it. True makes it a
            finding, and False leaves it out.
        batch_invariant: True promises that a row's bits do not depend on the rest of its batch.
    """

    strided: bool | None = None
    in_place: Sequence[str] | None = None
    deterministic: bool | None = None
    empty: bool | None = None
    keep: Sequence[str] = ()
    approximates: float = 0.0
    other_sizes: bool = True
    like_example: bool = False
    narrow: bool = False
    huge: bool | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        for name in (*PROMISES, "huge"):
            if not isinstance(getattr(self, name), bool | None):
                raise CannotVerify(f"a contract's {name} must be True, False or None, not {getattr(self, name)!r}")
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool):
                raise CannotVerify(f"a contract's {name} must be True or False, not {getattr(self, name)!r}")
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

    def require_known(self, tensors: Collection[str], scalars: Collection[str] = ()) -> None:
        for names, known in ((self.in_place or (), [*tensors, SAVED]), (self.keep, [*tensors, *scalars])):
            for given in names:
                if not any(covers([given], name) for name in known):
                    raise CannotVerify(unknown("tensor in the contract", given, known))

    def spelled(self) -> str:
        """The call that makes it, without the fields that are as by default."""
        said = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Contract({', '.join(f'{name}={getattr(self, name)!r}' for name in said)})"


def covers(names: Collection[str], tensor: str) -> bool:
    """Whether `names` include the tensor. The name of a list or a dict stands for all the tensors in it."""
    return any(tensor == name or tensor.startswith((f"{name}[", f"{name}.")) for name in names)


PROMISING = Contract().promising_the_unsaid()
