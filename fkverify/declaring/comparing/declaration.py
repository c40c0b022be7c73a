"""The op and the target that a subject amounts to."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.declaring import masking
from fkverify.declaring.arguments import Example, positional_names, returned_numbers, returned_tensors
from fkverify.declaring.cases import Axis, Cases, Draft
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.declaring.comparing import sizes, values
from fkverify.declaring.comparing.coverage import Coverage
from fkverify.declaring.comparing.domains import Domain
from fkverify.declaring.comparing.modules import Modules
from fkverify.declaring.comparing.subject import Subject
from fkverify.declaring.derived.reference import bounded
from fkverify.declaring.meaning import Argument, Meaning, Result, Role, free_name
from fkverify.declaring.op import Op
from fkverify.declaring.plain import under
from fkverify.declaring.target import Target
from fkverify.errors import CannotVerify, Rejected, one_line
from fkverify.hooks import activity
from fkverify.hooks.dispatch import tree_leaves
from fkverify.numerics.yardstick.wide import Wide
from fkverify.records import contracts, dtypes
from fkverify.records.cases import GIVEN, LAYOUTS, Case, Recipe
from fkverify.records.contracts import Contract
from fkverify.records.results import Comparison

DRAW, EMPTY = "example number", "with no rows"  # options of ours: no argument's name has a space
_CPU = torch.device("cpu")


class _Counting(Wide):
    largest = 0

    def step(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not op.is_view:
            self.largest = max([self.largest, *(one.numel() for one in tree_leaves(result) if isinstance(one, Tensor))])
        return result


@dataclass(frozen=True)
class ReferenceRun:
    """What the reference makes of one example, and what that costs."""

    shapes: list[list[int]]
    largest: int  # elements in one step's result
    steps: int


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Whichever generator an example is drawn from. The caller's own go on as if nothing had been drawn."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            torch.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _narrowest(tensors: Sequence[Tensor]) -> str:
    """The dtype of a case with these tensors. Steps beside fp8 are taken to be in bf16."""
    names = {dtypes.short_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
    for name in ("bf16", "fp16"):
        if name in names:
            return name
    return "bf16" if any(map(dtypes.is_quantised, names)) else "fp32"


class Declaration:
    """The op and the target of a comparison. `wanted` are dtypes to use in place of the example's narrowest."""

    def __init__(self, subject: Subject, contract: Contract, seed: int, wanted: Sequence[str] = ()) -> None:
        self.subject, self._seed = subject, seed
        self._modules = Modules(subject.kernel, subject.reference, shares=not subject.keeps_parameters)
        self._example = functools.lru_cache(maxsize=4)(self._new_example)
        self._forms: dict[tuple[Any, ...], ReferenceRun] = {}
        self._untried = dict(subject.untried)
        self.size_axes = {name: sizes.axis(listed) for name, listed in subject.sizes.items()}
        self._usual = self.example({})
        tensors = self.tensors({})
        if not tensors:
            raise CannotVerify("the example has no tensor: give the kernel's arguments as a tuple, such as (x, weight)")
        self._requires_grad = [*self._usual.requires_grad, *self._modules.requires_grad]
        self._written, self._returned = self._first_run(tensors)
        self._outputs = self._returned | {self._after(name): tensors[name] for name in self._written}
        self.dtype = _narrowest([*tensors.values(), *self._outputs.values()])
        contract.require_known([*tensors, *(f"d_{name}" for name in self._outputs)])
        self.domains = {
            name: domain
            for name, tensor in tensors.items()
            if not contracts.covers(contract.keep, name) and (domain := self._domain(name, tensor))
        }
        if fixed := [name for name, tensor in tensors.items() if self._is_left_as_it_is(name, tensor, contract)]:
            self._untried[f"other values of {', '.join(fixed)}"] = "buffers, codes and patterns stay as in the example"
        structure = [(name, [*tensor.shape], tensor.dtype) for name, tensor in tensors.items()]
        known_by = subject.reference_source, subject.sizes or structure, self._requires_grad, self._usual.constants()
        self.id = hashlib.sha256(repr(known_by).encode()).hexdigest()[:8]
        self.op = self._op(tensors, tuple(wanted) or (self.dtype,))
        self.target = Target(subject.target, subject.kernel_source, self._kernel, tuple(self.op.meaning.defaults))

    def record(self) -> Comparison:
        subject = self.subject
        return Comparison(self.id, subject.reference_source, subject.inputs_source, dict(subject.sizes), subject.saved)

    def _key(self, settings: AxisValues) -> tuple[Any, ...]:
        chosen = [axis.base if settings.get(name) is None else settings[name] for name, axis in self.size_axes.items()]
        return tuple(chosen), 0 if self.subject.is_fixed else settings.get(DRAW, 0), settings.get(EMPTY, False)

    def _new_example(self, chosen: tuple[int, ...], draw: int, is_empty: bool) -> Example:
        subject, named = self.subject, dict(zip(self.size_axes, chosen, strict=True))
        try:
            with _seeded((self._seed * 1000 + draw) % 2**32), torch.enable_grad():
                args, kwargs = subject.make(**named)
        except CannotVerify:
            raise
        except Exception as error:
            raise Rejected(f"the function that makes the inputs raised {one_line(error)}, for {named}") from error
        names = subject.names or positional_names([subject.kernel, subject.reference], len(args))
        example = Example((args, kwargs), names)
        if is_empty:
            first = next(iter(example.tensors.values()))
            for name, tensor in example.tensors.items():
                if tensor.shape[:1] == first.shape[:1] and tensor.dim() >= min(
                    first.dim(), 2 * tensor.is_floating_point()
                ):
                    example.tensors[name] = tensor[:0] if tensor.dim() else tensor
                elif not tensor.is_floating_point():
                    raise Rejected(f"`{name}` may point into the rows that an empty case lacks")
        return example

    def example(self, settings: AxisValues) -> Example:
        return self._example(*self._key(settings))

    def tensors(self, settings: AxisValues) -> dict[str, Tensor]:
        example = self.example(settings)
        if example.tensors.keys() != self._usual.tensors.keys():
            raise Rejected(f"the inputs hold other tensors for some sizes: {', '.join(example.tensors)}")
        return example.tensors | self._modules.tensors

    def _after(self, name: str) -> str:
        return f"{name} afterwards"

    def _reference(self, arguments: Mapping[str, Any]) -> Any:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        device = next(iter(tensors.values())).device
        try:
            return self._modules.call_reference(tensors, self.example(arguments).call_with(tensors), device)
        except CannotVerify:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
            raise Rejected(f"the reference raised {one_line(error)}, in float64, on {shapes}") from error

    def _first_run(self, tensors: dict[str, Tensor]) -> tuple[list[str], dict[str, Tensor]]:
        """Which arguments the reference writes, and what else it returns, in the dtypes that it gives them."""
        mode = Wide(_CPU, dtypes.torch_dtype(_narrowest(list(tensors.values()))))
        copies = {name: mode.take(tensor) for name, tensor in tensors.items()}
        with under(mode), activity.observed() as seen:
            returned = returned_tensors(everything := self._reference(copies))
        if returned_numbers(everything):
            self._untried["the Python numbers that it returns"] = "only tensors are compared: return them as tensors"
        if seen.launches:
            raise CannotVerify("the reference launches a Triton kernel: it must be plain PyTorch, and comes second")
        written = [
            name
            for name, copy in copies.items()
            if not torch.equal(copy.double().nan_to_num(), tensors[name].double().nan_to_num())
        ]
        storages = [copies[name].untyped_storage() for name in written]
        if all(tensor.untyped_storage() in storages for tensor in returned.values()):
            if not written:
                raise CannotVerify("the reference returns no tensor, and writes to none of its arguments")
            return written, {}
        with contextlib.suppress(Rejected), torch.no_grad():  # PyTorch lacks some ops in narrow dtypes
            returned = returned_tensors(self._reference({name: tensor.clone() for name, tensor in tensors.items()}))
        names = self.subject.output_names or [free_name(name, tensors) for name in returned]
        if len(names) != len(returned):
            raise CannotVerify(f"the reference returns {len(returned)} tensors, and not {', '.join(names)}")
        self._keys = list(returned)
        return written, dict(zip(names, returned.values(), strict=True))

    def _domain(self, name: str, tensor: Tensor) -> Domain | None:
        is_buffer = name in self._modules.tensors and name not in self._modules.parameters
        if is_buffer or (name in self._written and not bool(tensor.double().any())):  # a kernel may add to zeros
            return None
        domain = Domain.of(tensor)
        if domain and not self.subject.shows_domain:
            return replace(domain, sign=0, within_one=False)
        return domain

    def _is_left_as_it_is(self, name: str, tensor: Tensor, contract: Contract) -> bool:
        """Of a float input, by our choice and not the user's."""
        is_input = tensor.is_floating_point() and tensor.numel() > 0 and name not in self._written
        return is_input and name not in self.domains and not contracts.covers(contract.keep, name)

    def _writable(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Autograd lets nobody write to a leaf."""
        return {**arguments, **{name: arguments[name].clone() for name in self._written if name in self._requires_grad}}

    def _plain(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        arguments = self._writable(arguments)
        returned = returned_tensors(self._reference(arguments))
        return [*(returned.values() if self._returned else ()), *(arguments[name] for name in self._written)]

    def _kernel(self, *tensors: Tensor, **options: Any) -> Any:
        named = self._writable(dict(zip(self.op.meaning.positional, tensors, strict=True)))
        returned = self._modules.call_kernel(named, self.example(options).call_with(named), tensors[0].device)
        found = returned_tensors(returned) if self._returned else {}
        if len(found) != len(self._returned):
            return returned if len(self._outputs) == 1 else None
        ordered = [found[key] for key in self._keys] if found and found.keys() == set(self._keys) else found.values()
        results = [*ordered, *(named[name] for name in self._written)]
        return results if len(results) > 1 else results[0]

    def form(self, settings: AxisValues) -> ReferenceRun:
        if (key := self._key(settings)) not in self._forms:
            mode = _Counting(_CPU, dtypes.torch_dtype(self.dtype))
            copies = {name: mode.take(tensor) for name, tensor in self.tensors(settings).items()}
            with under(mode):
                outputs = self._plain({**self._options(settings), **copies})
            if len(outputs) != len(self._outputs):
                raise Rejected(f"the reference returns {len(outputs)} tensors for some sizes")
            self._forms[key] = ReferenceRun([list(output.shape) for output in outputs], mode.largest, mode.steps)
        return self._forms[key]

    def _options(self, settings: AxisValues) -> dict[str, Any]:
        chosen, draw, is_empty = self._key(settings)
        return {**dict(zip(self.size_axes, chosen, strict=True)), DRAW: draw, EMPTY: is_empty}

    def _in(self, tensor: Tensor, dtype: str) -> str:
        name = dtypes.short_name(tensor.dtype)
        return dtype if name == self.dtype else name

    def _draft(self, choice: Choice, dtype: str, most: int) -> Draft:
        settings = {**choice.by_axis, DRAW: choice.seed}

        def recipe(name: str, tensor: Tensor) -> Recipe:
            regime = choice.get(values.axis_of(name), values.EXAMPLE)
            if regime == values.EXAMPLE and choice.seed and self.subject.is_fixed and name in self.domains:
                regime = values.NORMAL  # another seed must give other values
            plain = Recipe.of(list(tensor.shape), self._in(tensor, dtype), regime)
            return plain if tensor.is_contiguous() else replace(plain, strides=list(tensor.stride()), layout=GIVEN)

        changed = {choice[name] for name, axis in self.op.cases.axes.items() if choice[name] != axis.base}
        return Draft(
            tensors={name: recipe(name, tensor) for name, tensor in self.tensors(settings).items()},
            outputs=dict(zip(self._outputs, self.form(settings).shapes, strict=True)),
            options=self._options(settings),
            is_typical=changed <= {values.NORMAL} and not choice.get(EMPTY),
        )

    def _fill(self, case: Case, rng: np.random.RandomState) -> dict[str, Tensor]:
        """Values on which the reference is not finite are outside its domain, and give way to ordinary ones."""
        examples = self.tensors(case.options)

        def plain(tensors: dict[str, Tensor]) -> list[Tensor]:
            return self._plain({**case.options, **tensors})

        def drawn(name: str, regime: str, as_shown: bool) -> Tensor:
            example, dtype = examples[name], dtypes.torch_dtype(case.tensors[name].dtype)
            if regime == values.EXAMPLE or not example.numel():
                return example.to(dtype)
            domain = (Domain.of(example) if as_shown else None) or self.domains[name]
            return values.draw(regime, domain, example, dtype, rng)

        regimes = {name: recipe.values for name, recipe in case.tensors.items()}
        tensors = {name: drawn(name, regime, as_shown=False) for name, regime in regimes.items()}
        varied = {name: regime for name, regime in regimes.items() if regime != values.EXAMPLE}
        with_zeros = [name for name, regime in varied.items() if regime in values.WITH_ZEROS]
        probe = masking.Probe(plain, case)
        if varied and not self.subject.shows_domain and not probe.stays_finite(tensors):
            tensors |= {name: drawn(name, regime, as_shown=True) for name, regime in varied.items()}
        if with_zeros and not probe.stays_finite(tensors):
            signed = [name for name in with_zeros if self.domains[name].sign or not self.subject.shows_domain]
            tensors |= {name: drawn(name, values.NORMAL, as_shown=True) for name in signed}
            if not probe.stays_finite(tensors):
                tensors |= {name: drawn(name, values.NORMAL, as_shown=True) for name in with_zeros}
        return masking.as_the_case_says(case, plain, tensors, rng)

    def _formats(self, example: Tensor, case: Case) -> tuple[str, ...]:
        """A reference may leave in fp32 what a kernel stores as it does its inputs. Indices have two usual dtypes."""
        own = self._in(example, case.dtype)
        if not example.is_floating_point():
            return (own, "int64", "int32") if own in ("int64", "int32") else (own,)
        if dtypes.is_quantised(own):
            return (own,)
        return (own, case.dtype) if own != "fp64" else (case.dtype, own)

    def _empty(self) -> list[AxisValues]:
        if not self.subject.may_be_empty:
            return []
        sizes = self.subject.sizes
        listed = [name for name, allowed in sizes.items() if 0 in allowed]
        return [{name: 0} for name in listed or list(sizes)[:1]] or [{EMPTY: True}]

    def _op(self, tensors: dict[str, Tensor], wanted: tuple[str, ...]) -> Op:
        def argument(name: str, tensor: Tensor) -> Argument:
            differentiable = name in self._requires_grad
            if name in self._written and not differentiable:
                return Argument(name, Role.IN_PLACE)
            if not tensor.is_floating_point():
                return Argument(name, Role.MASK if tensor.dtype == torch.bool else Role.INDEX)
            role = Role.PARAMETER if name in self._modules.parameters else Role.INPUT
            return Argument(name, role, differentiable=differentiable)

        def output(name: str, example: Tensor) -> Result:
            is_rounded = example.is_floating_point() and example.element_size() > 1
            formats = functools.partial(self._formats, example)
            is_counter = name in map(self._after, self._modules.counters)
            return Result(name, Role.OUTPUT if is_rounded else Role.INDEX, formats=formats, is_constant=is_counter)

        defaults = {**dict.fromkeys(self.size_axes), DRAW: 0, EMPTY: False}
        if clash := defaults.keys() & tensors.keys():
            raise CannotVerify(f"a size cannot be called {clash.pop()!r}, since a tensor is")
        options = (Argument(name, Role.OPTION, default=default) for name, default in defaults.items())
        meaning: Meaning = Meaning(
            name=self.subject.name,
            arguments=(*(argument(*named) for named in tensors.items()), *options),
            outputs=tuple(output(*named) for named in self._outputs.items()),
            reference=lambda call: bounded(meaning, call),
            plain=self._plain,
            dtypes=wanted,
        )
        axes = {values.axis_of(name): Axis("values", values.REGIMES) for name in self.domains}
        untried = dict(self._untried)
        if self._modules.unpaired and not self.subject.keeps_parameters:
            untried[f"the gradients of {', '.join(self._modules.unpaired)}"] = "the reference has no such parameters"
        cases = Cases(
            axes={**self.size_axes, **axes},
            draft=self._draft,
            fill=self._fill,
            untried=untried,
            listed=functools.cache(lambda profile: Coverage(self, list(self.domains), profile, self._seed).listing()),
            empty=self._empty(),
            layouts=(GIVEN, *(layout for layout in LAYOUTS if layout != "expanded")),  # which would change the values
            upstream=values.UPSTREAM,
            example=self.id,
        )
        return Op(meaning=meaning, cases=cases)
