"""A KernelBench problem and a solution to it: `Model` against `ModelNew`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from fkverify.declaring.arguments import Arguments, positional_names, returned_tensors
from fkverify.declaring.comparing import fitting, initial_values, kernelbench_sizes, solutions
from fkverify.declaring.comparing.fitting import Sizes
from fkverify.declaring.comparing.kernelbench_sizes import ProblemFile
from fkverify.declaring.comparing.subject import OwnSizes, Subject
from fkverify.errors import CannotVerify, KernelFault, one_line
from fkverify.hooks.dispatch import TorchDispatchMode, true_device
from fkverify.records.files import sources

_SEED = 42  # the benchmark's own. Each module is built right after it, and no parameter is copied.
_TRAINING_CALLS = 3  # one may happen to drop no path
BUILDS_A_KERNEL = re.compile(r"load_inline|cpp_extension|cutlass|cupy|tilelang|numba|cuda\.tile|nvrtc|ctypes")


class NoDropout(KernelFault):
    """The solution gives the same in training as in evaluation, and the problem does not."""

    kind = "logic"


class _Draws(TorchDispatchMode):
    """Notes whether random numbers are drawn."""

    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def _with_the_same_noise() -> Iterator[None]:
    """`torch.randn` gives the same numbers in each such block, as for the first state of a recurrence."""
    rng = np.random.RandomState(_SEED)

    def randn(*size: Any, **like: Any) -> Tensor:
        noise = torch.zeros(*size, **{name: value for name, value in like.items() if name != "generator"})
        return noise.copy_(torch.from_numpy(rng.standard_normal(noise.shape).astype(np.float32)))

    with mock.patch.object(torch, "randn", randn):
        yield


def _forward(model: nn.Module, inputs: Any, copies_weights: bool) -> Any:
    """Calls it on copies of its buffers, so that no case leaves its running statistics to the next.

    The reference's other tensors are copied too, since that makes them float64.
    """
    first = next(one for one in inputs if isinstance(one, Tensor))
    device = first.device
    state: dict[str, Tensor] = dict(model.named_buffers(remove_duplicate=False))
    for prefix, part in model.named_modules() if copies_weights else ():
        own = itertools.chain(part.named_parameters(recurse=False), vars(part).items())
        state |= {f"{prefix}.{name}".lstrip("."): one for name, one in own if isinstance(one, Tensor)}
    copies = {name: tensor.detach().to(device, copy=True) for name, tensor in state.items()}
    if not copies_weights:
        for parameter in model.parameters():  # it moves for good, so that what a solution does to it lasts
            if true_device(parameter) != true_device(first):
                parameter.data = parameter.data.to(device)
        copies |= {name: tensor.detach().to(device) for name, tensor in model.named_parameters(remove_duplicate=False)}
    with _with_the_same_noise():
        return torch.func.functional_call(model, copies, tuple(inputs), tie_weights=False)


def _built(file: Path, model: Callable[..., Any], names: dict[str, Any], starts: set[initial_values.Start]) -> Any:
    try:
        with torch.random.fork_rng([]), initial_values.moved_as_they_are_made(starts):
            torch.manual_seed(_SEED)
            arguments = names["get_init_inputs"]()
            torch.manual_seed(_SEED)
            initial_values.move_all(built := model(*arguments), starts)
    except CannotVerify:
        raise
    except Exception as error:
        raise CannotVerify(f"cannot build the model of {file}: {one_line(error)}") from error
    return built


def _changes_in_training(model: nn.Module, inputs: Any) -> bool:
    def results(is_training: bool) -> list[Tensor]:
        return list(returned_tensors(_forward(model.train(is_training), inputs, copies_weights=False)).values())

    try:
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(_SEED)
            steady = results(False)
            return any(not all(map(torch.equal, results(True), steady)) for _ in range(_TRAINING_CALLS))
    finally:
        model.eval()


class _Models:
    """The problem's model and the solution's, at each choice of sizes. Its number is text, which no case varies.

    The benchmark leaves them in training mode. With dropout no one result is right there, so they are evaluated.
    """

    def __init__(
        self, solution: Path, path: Path, problem: ProblemFile, sizes: dict[int, Sizes], is_plain: bool
    ) -> None:
        self._solution, self._path, self._is_plain = solution, path, is_plain
        self._names = functools.cache(lambda number: problem.load(sizes[number]))
        self.at: dict[int, tuple[nn.Module, nn.Module]] = {}  # the solution's first
        with problem.shapes.run(), _with_the_same_noise(), contextlib.suppress(NotImplementedError):
            names, self.draws = problem.load(sizes[1]), _Draws()
            model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
            self.count = len(inputs)
            with self.draws:
                model(*inputs)
        self._drops_out: bool | None = None if self.draws.seen else True  # whether the solution does as it should

    @functools.cached_property
    def _new_model(self) -> Any:
        return sources.load(f"{self._solution}:ModelNew")

    @contextlib.contextmanager
    def _at_the_same_sizes(self, number: int) -> Iterator[None]:
        """A solution may have copied the problem's top-level sizes, and read them as the problem does."""
        theirs, own, now = (
            vars(sys.modules[self._new_model.__module__]),
            self._names(fitting.OWN),
            self._names(number),
        )
        sizes = (name for name, value in own.items() if type(value) in (int, tuple, list) and value != now[name])
        copied = {name: own[name] for name in sizes if repr(theirs.get(name)) == repr(own[name])}
        theirs.update({name: now[name] for name in copied})
        try:
            yield
        finally:
            theirs.update(copied)

    def make(self, sizes: int) -> Arguments:
        names = self._names(sizes)
        if sizes not in self.at:
            reference = _built(self._path, names["Model"], names, set())
            if starts := set() if self._is_plain else initial_values.starts_of(reference):
                reference = _built(self._path, names["Model"], names, starts)
            with self._at_the_same_sizes(sizes):
                pair = _built(self._solution, self._new_model, names, starts), reference
            self.at[sizes] = (pair[0].eval(), pair[1].eval()) if self.draws.seen else pair
        return tuple(names["get_inputs"]()), {"number": str(sizes)}

    def kernel(self, *inputs: Any, number: str) -> Any:
        model, reference = self.at[int(number)]
        if self._drops_out is None:
            self._drops_out = _changes_in_training(model, inputs) or not _changes_in_training(reference, inputs)
        if not self._drops_out:
            raise NoDropout("it has no dropout: in training mode it gives what it does in evaluation mode")
        with solutions.without_cudnns_tf32(), self._at_the_same_sizes(int(number)):
            return _forward(model, inputs, copies_weights=False)

    def reference(self, *inputs: Any, number: str) -> Any:
        with solutions.without_cudnns_tf32():
            return _forward(self.at[int(number)][1], inputs, copies_weights=True)


def _left_out(own: Sizes, chosen: dict[int, Sizes], has_dropout: bool) -> dict[str, str]:
    left_out = {}
    if own not in chosen.values():
        ran = "; ".join(f"in sizes {number}, {fitting.changes(own, sizes)}" for number, sizes in chosen.items())
        left_out["the problem's own sizes, all at once"] = f"they do not fit, and were shrunk: {ran}"
    if has_dropout:
        left_out["the rate and the scale of dropout"] = "no one result is right, so both models ran in evaluation mode"
    return left_out


def subject(solution: Path, path: Path, is_plain: bool = False) -> Subject:
    """The solution against the problem at `path`. `is_plain` is for the cases of a run that lacks `AS_ITS_HARNESS`."""
    problem = ProblemFile(path, most_steps=math.inf) if is_plain else ProblemFile(path)
    own = problem.sizes
    try:
        chosen = (kernelbench_sizes.as_first_chosen if is_plain else kernelbench_sizes.chosen)(problem)
        fitting.require_affordable(path.stem, sum(problem.cost(chosen[1]).elements))
        nearest = kernelbench_sizes.nearest(problem, chosen[1]) or chosen[1]
        models = _Models(solution, path, problem, chosen | {fitting.NEAREST: nearest, fitting.OWN: own}, is_plain)
    except CannotVerify:
        raise
    except Exception as error:
        raise CannotVerify(f"cannot run the problem {path}: {one_line(error)}") from error
    for number in chosen:
        models.make(number)
    own_sizes = OwnSizes(
        nearest=None if nearest in chosen.values() else {"sizes": fitting.NEAREST},
        nearest_described=fitting.changes(own, nearest),
        exact=None if own in chosen.values() else {"sizes": fitting.OWN},
    )
    return Subject(
        name=path.stem,
        kernel=models.kernel,
        reference=models.reference,
        make=models.make,
        sizes={"sizes": list(chosen)},
        listed=("sizes",),
        target=str(solution),
        kernel_source=str(solution),
        reference_source=str(path),
        saved="" if is_plain else fitting.AS_ITS_HARNESS,
        names=tuple(positional_names(list(models.at[1]), models.count)),
        shows_domain=False,
        own_sizes=None if is_plain else own_sizes,
        may_be_empty=False,
        only_pytorch=not BUILDS_A_KERNEL.search(solution.read_text(errors="replace")),
        untried=_left_out(own, chosen, models.draws.seen),
    )
