"""What is to be compared."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fkverify.declaring.arguments import Arguments


@dataclass(frozen=True, kw_only=True)
class OwnSizes:
    """What a benchmark's problem has beside the sizes that fit. The settings are values for a subject's `sizes`."""

    nearest: Mapping[str, int] | None  # the settings nearest to its own sizes that one run can afford, if they are new
    nearest_described: str
    exact: Mapping[str, int] | None  # those of its own, if no case has them. Its tensors may not fit in memory.
    shrunk_constants: str = ""  # in words. A solution may rely on a constant.


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A kernel, its reference, and the means to make examples for them."""

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    make: Callable[..., Arguments]  # an example, from a value for each of `sizes`
    sizes: Mapping[str, list[int]] = field(default_factory=dict)
    listed: tuple[str, ...] = ()  # those of the sizes whose every value must run
    is_inference: bool = False  # whether it is compared under `no_grad`, and so needs no backward pass
    is_fixed: bool = False  # whether `make` always gives the same values
    target: str  # the kernel's name in reports
    # How another process finds them again. Each is empty if it cannot.
    kernel_source: str = ""
    reference_source: str = ""
    inputs_source: str = ""
    saved: str = ""
    names: tuple[str, ...] = ()  # of the positional arguments, if the signatures do not say
    output_names: tuple[str, ...] = ()
    # A benchmark's inputs are often `rand`, which says nothing of the op's domain.
    shows_domain: bool = True
    own_sizes: OwnSizes | None = None
    only_pytorch: bool = False  # whether its source is known to hold no kernel, unless in Triton
    may_be_empty: bool = True
    untried: Mapping[str, str] = field(default_factory=dict)  # what is left out, and why

    @property
    def is_benchmark(self) -> bool:
        """Whether it is a benchmark's problem, which fixes its sizes, layouts and scalars."""
        return not self.may_be_empty
