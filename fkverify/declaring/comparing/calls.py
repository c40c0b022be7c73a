"""Calls a comparison's kernel and reference on named tensors, and gives their results in one order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.arguments import as_real, returned_numbers, returned_tensors
from fkverify.declaring.comparing import returns
from fkverify.declaring.comparing.examples import TRAINING, Examples
from fkverify.declaring.comparing.modules import Modules
from fkverify.declaring.comparing.subject import Subject
from fkverify.declaring.costs import CostLimit
from fkverify.declaring.meaning import free_name
from fkverify.declaring.plain import under
from fkverify.errors import CannotVerify, Rejected, one_line
from fkverify.hooks import activity
from fkverify.numerics.yardstick.wide import Wide
from fkverify.records import dtypes
from fkverify.references.model import chunks

CPU = torch.device("cpu")
_NOISE = 2.0**-20  # float64 has 2**-29 of the roundings of fp32


def narrowest(tensors: Iterable[Tensor]) -> str:
    """The dtype of a case with these tensors. Steps beside fp8 are taken to be in bf16."""
    names = {dtypes.short_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
    for name in ("bf16", "fp16"):
        if name in names:
            return name
    if any(map(dtypes.is_quantised, names)):
        return "bf16"
    return "fp64" if names == {"fp64"} else "fp32"


def after(name: str) -> str:
    """The name of the output that an argument is once it has been written to."""
    return f"{name} afterwards"


def _is_the_same(copy: Tensor, tensor: Tensor) -> bool:
    parts = ((copy[where].double(), tensor[where].double()) for where in chunks(tensor.shape, CPU))
    return copy.shape == tensor.shape and all(
        torch.equal(one, other) or torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in parts
    )


def _is_constant(exact: Tensor, as_written: Tensor) -> bool:
    """Whether a result is one number, or is 0 but for its roundings, as the gradient of a key's bias is."""
    if exact.numel() < 2:
        return False
    low, high = map(float, exact.detach().double().aminmax())
    return low == high or max(-low, high) < _NOISE * max(float(as_written.double().abs().max()), _NOISE)


def _as_tensor(number: Any, like: Tensor) -> Tensor:
    return like.new_tensor(number, dtype=torch.int64 if isinstance(number, Integral) else torch.float64)


@contextlib.contextmanager
def _in_its_mode(function: Any, options: Mapping[str, Any]) -> Iterator[None]:
    """Puts a module in evaluation mode for a call whose options say so."""
    modes = {module: module.training for module in function.modules()} if options.get(TRAINING) is False else {}
    try:
        if modes:
            function.eval()
        yield
    finally:
        for module, was_training in modes.items():  # each module comes before its parts
            module.train(was_training)


class Calls:
    """The outputs are the tensors that the reference returns, the arguments that it writes, and the numbers."""

    def __init__(self, subject: Subject, examples: Examples, device: torch.device) -> None:
        self._subject, self._examples = subject, examples
        self.modules = Modules(subject.kernel, subject.reference, examples.usual, device)
        self.tensors = examples.usual.tensors | self.modules.tensors  # those of the usual example
        if not self.tensors:
            raise CannotVerify("the example has no tensor: give the kernel's arguments as a tuple, such as (x, weight)")
        self.requires_grad = [] if subject.is_inference else examples.usual.requires_grad + self.modules.requires_grad
        self.cost = CostLimit()  # of the reference on the example
        self.constant: list[bool] = []  # of each tensor that the reference returns, if it is a benchmark's
        self.written, self._expected = self._first_run()
        self._returned = self._named(returned_tensors(self._expected))
        numbers = [_as_tensor(number, torch.empty(0)) for number in returned_numbers(self._expected)]
        taken = [*self.tensors, *self._returned]
        names = ["number"] if len(numbers) == 1 else [f"number{at}" for at in range(len(numbers))]
        self.numbers = {free_name(name, taken): number for name, number in zip(names, numbers, strict=True)}
        self.outputs = self._returned | {after(name): self.tensors[name] for name in self.written} | self.numbers
        if not self.outputs:
            raise CannotVerify("the reference returns no tensor, and writes to none of its arguments")
        self.dtype = narrowest([*self.tensors.values(), *self._returned.values()])

    def _reference(self, arguments: Mapping[str, Any]) -> Any:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        device = next(iter(tensors.values())).device
        try:
            with _in_its_mode(self._subject.reference, arguments):
                return self.modules.call_reference(tensors, self._examples.call(arguments), device)
        except CannotVerify:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
            raise Rejected(f"the reference raised {one_line(error)}, in float64, on {shapes}") from error

    def _first_run(self) -> tuple[list[str], Any]:
        """Which arguments the reference writes, and what it returns besides, in the dtypes that it gives them."""
        tensors = self.tensors
        mode = Wide(CPU, dtypes.torch_dtype(narrowest(tensors.values())))
        copies = {name: mode.take(tensor) for name, tensor in tensors.items()}
        with self.cost, under(mode), activity.observed() as seen:
            returned = self._reference(copies)
        if seen.launches:
            raise CannotVerify("the reference launches a GPU kernel: it must be plain PyTorch, and comes second")
        written = [name for name, copy in copies.items() if not _is_the_same(copy, tensors[name])]
        storages = [copies[name].untyped_storage() for name in written]
        is_new = (tensor.untyped_storage() not in storages for tensor in returned_tensors(returned).values())
        if not any(is_new) and not returned_numbers(returned):
            return written, None
        exact = returned_tensors(returned).values()
        with contextlib.suppress(Rejected), torch.no_grad():  # PyTorch lacks some ops in narrow dtypes
            returned = self._reference({name: tensor.clone() for name, tensor in tensors.items()})
        if self._subject.own_sizes:
            self.constant = list(map(_is_constant, exact, returned_tensors(returned).values()))
        return written, returned

    def _named(self, returned: dict[str, Tensor]) -> dict[str, Tensor]:
        names = self._subject.output_names or [free_name(name, self.tensors) for name in returned]
        if returned and len(names) != len(returned):
            raise CannotVerify(f"the reference returns {len(returned)} tensors, and not {', '.join(names)}")
        return dict(zip(names, returned.values(), strict=False))

    def _writable(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments, with copies of the leaves that are written to, which autograd would not allow."""
        return {**arguments, **{name: arguments[name].clone() for name in self.written if name in self.requires_grad}}

    def _in_order(self, leaves: list[Any], arguments: Mapping[str, Any]) -> list[Tensor]:
        like = arguments[next(iter(self.tensors))]
        tensors = [as_real(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        numbers = [_as_tensor(leaf, like) for leaf in leaves if not isinstance(leaf, Tensor)]
        return [*tensors, *(arguments[name] for name in self.written), *numbers]

    def reference(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        arguments = self._writable(arguments)
        returned = self._reference(arguments)
        try:
            return self._in_order(
                [] if self._expected is None else returns.matched(self._expected, returned), arguments
            )
        except returns.WrongForm as error:
            raise Rejected(f"the reference's result has another form than on the example: {error}") from None

    def in_float64(self, arguments: Mapping[str, Any], mode: Wide | None = None) -> list[Tensor]:
        """The reference's outputs. `arguments` are tensors and options, and those that it lacks are the example's."""
        mode = mode or Wide(CPU, dtypes.torch_dtype(self.dtype))
        given = {**self.tensors, **arguments}
        copies = {name: mode.take(value) if isinstance(value, Tensor) else value for name, value in given.items()}
        with under(mode):
            return self.reference(copies)

    def kernel(self, *tensors: Tensor, **options: Any) -> Any:
        self.modules.require_the_same_parameters(is_trained=not self._subject.is_inference)
        named = self._writable(dict(zip(self.tensors, tensors, strict=True)))
        with torch.set_grad_enabled(not self._subject.is_inference), _in_its_mode(self._subject.kernel, options):
            arguments = self._examples.call(options | named)
            returned = self.modules.call_kernel(named, arguments, tensors[0].device)
        results = self._in_order([] if self._expected is None else returns.matched(self._expected, returned), named)
        return results if len(results) > 1 else results[0]
