"""Makes the values of a comparison's tensors, within the example's domain or within the reference's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fkverify.declaring import masking
from fkverify.declaring.comparing import domains, integers, values
from fkverify.declaring.comparing.calls import Calls
from fkverify.declaring.comparing.domains import Domain
from fkverify.declaring.comparing.subject import Subject
from fkverify.declaring.comparing.survey import ReferenceSurvey
from fkverify.declaring.regimes import Random
from fkverify.errors import Rejected
from fkverify.records import contracts, dtypes
from fkverify.records.cases import Case
from fkverify.records.contracts import Contract

# Results that grow this much more than the square of an input has it for a decay, which multiplies at every step.
_EXPLODES = 1e3
_MOST_DRAWN = 1 << 20  # elements of a benchmark's weights, whose further rows repeat those
_MOST_PROBED = 4  # of its tensors, for a wider domain. Each takes a run of the reference, and a layer has dozens.


def _within_range(drawn: Tensor, example: Tensor) -> Tensor:
    """Drawn values, clamped to the example's finite values.

    One that is constant, as a new module's weight is, shows no range.
    """
    finite = example.double()[example.double().isfinite()]
    if not len(finite) or finite.min() == finite.max():
        return drawn
    wide = drawn.double()
    return torch.where(wide.isfinite(), wide.clamp(finite.min(), finite.max()), wide).to(drawn.dtype)


def _first_rows(example: Tensor, domain: Domain) -> Tensor | None:
    """An odd number of a large tensor's rows, which no tile divides. None if its places differ in kind."""
    if example.numel() <= 2 * _MOST_DRAWN or example.dim() < 2 or domain.keeps_zeros:
        return None
    rows = example.flatten(0, -2)[: _MOST_DRAWN // example.shape[-1] | 1]
    return rows if len(rows) > 1 and not domains.has_masks(example.float()) else None


def _repeated(rows: Tensor, shape: torch.Size) -> Tensor:
    return rows[torch.arange(math.prod(shape[:-1])) % len(rows)].view(shape)


def _largest(results: list[Tensor]) -> float:
    return max(
        (float(result.double().abs().max().nan_to_num(math.inf, math.inf)) for result in results if result.numel()),
        default=0.0,
    )


class Filling:
    """Makes the values of a comparison's tensors.

    `domains` are those that the example shows, and `wider` those that the reference allows.
    """

    def __init__(self, calls: Calls, survey: ReferenceSurvey, contract: Contract, subject: Subject) -> None:
        self._calls, self._survey, self._contract = calls, survey, contract
        self._shows_domain = subject.shows_domain or contract.like_example
        self._is_a_benchmarks = subject.own_sizes is not None  # the stored cases of others must keep their values
        self.free = {name: one for name, one in calls.tensors.items() if not contracts.covers(contract.keep, name)}
        shown = {name: self._shown(name, tensor) for name, tensor in self.free.items() if not self._is_buffer(name)}
        self.domains = {name: domain for name, domain in shown.items() if domain}

    def _is_buffer(self, name: str) -> bool:
        return name in self._calls.modules.tensors and name not in self._calls.modules.parameters

    def _shown(self, name: str, tensor: Tensor) -> Domain | None:
        if name in self._calls.written and not self._is_buffer(name) and not bool(tensor.double().any()):
            return None  # a kernel may add to zeros, so other values are beyond the example
        domain = Domain.of(tensor)
        return replace(domain, sign=0, within_one=False) if domain and not self._shows_domain else domain

    def _unshown(self, name: str, tensor: Tensor) -> Domain | None:
        """The domain to try beyond the example, for a float tensor that stays as it is within it.

        A buffer, an output that starts as zeros and whole numbers are data like any other. A pattern is structure,
        unless nothing else can vary.
        """
        is_zeroed_output = name in self._calls.written and self._shows_domain and not bool(tensor.double().any())
        if (self._is_buffer(name) or is_zeroed_output) and (domain := Domain.of(tensor)):
            return domain
        use, is_alone = self._survey.usage.of[name], not self.domains and name == next(iter(self._calls.tensors))
        if name in self._calls.written or name in self._survey.structures or use.is_cast_to_integer:
            return None
        x = tensor.double()
        is_symmetric = x.dim() > 1 and x.shape[-1] == x.shape[-2] and torch.equal(x, x.mT)
        is_counting = bool((x.frac() == 0).all()) and not bool((x.frexp().mantissa.abs() == 0.5).all())
        if (is_alone and not is_symmetric) or (is_counting and not domains.has_a_pattern(x)):
            return Domain(sign=domains.common_sign(x))
        return None

    @cached_property
    def _usual_size(self) -> float:
        return _largest(self._calls.in_float64({}))

    def _widened(self, name: str, domain: Domain) -> Domain:
        """A domain without the sign and the range, as far as the reference stays finite and does not explode."""
        example = self._calls.tensors[name]
        is_log_of_a_decay = domain.sign < 0 and self._survey.usage.of[name].is_exponent
        if domain.norm or not (domain.sign or domain.within_one) or self._usual_size == math.inf:
            return domain
        rng, size = np.random.RandomState(0), 3 * max(domain.size, 1)
        probe = torch.from_numpy(np.asarray(size * rng.uniform(0.7, 1, example.shape)))
        probe = probe * torch.tensor([-1, 1]).repeat(example.numel())[: example.numel()].reshape(example.shape)
        signs = [domain.sign] if is_log_of_a_decay else dict.fromkeys([0, domain.sign])
        for within_one in dict.fromkeys([False, domain.within_one]):
            for wider in (replace(domain, sign=sign, within_one=within_one) for sign in signs):
                try:
                    largest = _largest(self._calls.in_float64({name: wider.confine(probe, example.double())}))
                except Rejected:  # it checks its own domain
                    continue
                if largest == math.inf:
                    continue
                explodes = largest > _EXPLODES * (size / domain.size) ** 2 * max(self._usual_size, 1)
                return domain if explodes else wider
        return domain

    @cached_property
    def wider(self) -> dict[str, Domain]:
        floats = {name: tensor for name, tensor in self.free.items() if tensor.is_floating_point() and tensor.numel()}
        found = {
            name: Domain.of(tensor) if name in self.domains else self._unshown(name, tensor)
            for name, tensor in floats.items()
        }
        domains = {name: domain for name, domain in found.items() if domain}
        narrow = [name for name, domain in domains.items() if domain.sign or domain.within_one]
        probed = narrow[: _MOST_PROBED if self._is_a_benchmarks else None]
        return domains | {name: self._widened(name, domains[name]) for name in probed}

    def fill(self, case: Case, examples: Mapping[str, Tensor], rng: Random) -> dict[str, Tensor]:
        """Values on which the reference is not finite are outside its domain, and give way to ordinary ones."""

        def plain(tensors: dict[str, Tensor]) -> list[Tensor]:
            return self._calls.reference({**case.options, **tensors})

        def drawn(name: str, regime: str, as_shown: bool) -> Tensor:
            example, dtype = examples[name], dtypes.torch_dtype(case.tensors[name].dtype)
            if regime == values.EXAMPLE or not example.numel() or name in structured:
                return example.to(dtype)
            if is_beyond := regime not in values.REGIMES:
                domain, draw = self.wider[name], values.draw_beyond
            else:
                domain, draw = (Domain.of(example) if as_shown else None) or self.domains[name], values.draw
            if self._is_a_benchmarks and (rows := _first_rows(example, domain)) is not None:
                tensor = _repeated(draw(regime, domain, rows, dtype, rng), example.shape)
            else:
                tensor = draw(regime, domain, example, dtype, rng)
            is_clamped = self._contract.like_example and not (domain.norm or is_beyond)
            return _within_range(tensor, example) if is_clamped else tensor

        regimes = {name: recipe.values for name, recipe in case.tensors.items()}
        structured = [name for name, regime in regimes.items() if regime in integers.REGIMES]
        tensors = {name: drawn(name, regime, as_shown=False) for name, regime in regimes.items()}
        varied = {name: regime for name, regime in regimes.items() if regime in values.REGIMES[1:]}
        with_zeros = [name for name, regime in varied.items() if regime in values.WITH_ZEROS]
        probe = masking.Probe(plain, case)
        if varied and not self._shows_domain and not probe.stays_finite(tensors):
            tensors |= {name: drawn(name, regime, as_shown=True) for name, regime in varied.items()}
        if with_zeros and not probe.stays_finite(tensors):
            signed = [name for name in with_zeros if self.domains[name].sign or not self._shows_domain]
            tensors |= {name: drawn(name, values.NORMAL, as_shown=True) for name in signed}
            if not probe.stays_finite(tensors):
                tensors |= {name: drawn(name, values.NORMAL, as_shown=True) for name in with_zeros}
        for name in structured:
            candidates = self._survey.structures[name].candidates(regimes[name], tensors[name], rng)
            tensors[name] = next(
                (one for one in candidates if probe.stays_finite(tensors | {name: one})), tensors[name]
            )
        return masking.as_the_case_says(case, plain, tensors, rng)
