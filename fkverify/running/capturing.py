"""Records an op's inputs from a running model."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fkverify import ops
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify, unknown
from fkverify.records import capture_file
from fkverify.records.capture_file import Contents, Header
from fkverify.records.files import disk


class Recorder:
    """What `capture` gives. Call it with the op's own arguments, or `wrap` a function that takes them."""

    def __init__(self, op: Op, given: dict[str, Any], calls: int) -> None:
        self.op, self._most_calls = op, calls
        self._argument_names = (*op.meaning.positional, *op.meaning.defaults)
        self._tensor_names = (*op.meaning.positional, *op.meaning.optional_tensors)
        given = self._checked(given)
        self.tensors: dict[str, list[Tensor]] = defaultdict(list)  # by argument, one for each call
        self.options = {name: value for name, value in given.items() if name not in self._tensor_names}
        self._shared = {name: value for name, value in given.items() if isinstance(value, Tensor)}  # by all calls

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments, with each option as a value that the file can hold."""
        checked = dict(given)
        for name, value in given.items():
            if name not in self._argument_names:
                raise CannotVerify(unknown(f"argument of {self.op.name}", name, self._argument_names))
            if name in self._tensor_names:
                continue
            checked[name] = option = capture_file.as_option(value)
            if not capture_file.is_option_value(option):
                raise CannotVerify(f"the option {name} must be a number, text or None, not {type(option).__name__}")
        return checked

    def keep(self, name: str, value: Any) -> None:
        """Records one argument of the next call. Of a module that returns a tuple, it is the first element."""
        value = value[0] if isinstance(value, tuple) else value
        if not isinstance(value, Tensor):
            raise CannotVerify(f"{name} must be a tensor, not {type(value).__name__}")
        if len(self.tensors.setdefault(name, [])) < self._most_calls:  # a copy: the model may go on to overwrite it
            self.tensors[name].append(value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        given = self._checked(dict(zip(self._argument_names, args, strict=False)) | kwargs)
        for name, value in given.items():
            if name in self._tensor_names:
                if value is not None:
                    self.keep(name, value)
            elif self.options.setdefault(name, value) != value:
                raise CannotVerify(
                    f"a capture holds one set of options, and {name} went from {self.options[name]} to {value}"
                )

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Keywords that the op does not know are passed on, and not recorded."""

        @functools.wraps(function)
        def recording(*args: Any, **kwargs: Any) -> Any:
            self(*args, **{name: value for name, value in kwargs.items() if name in self._argument_names})
            return function(*args, **kwargs)

        return recording

    def whole_calls(self) -> int:
        """How many calls have all their tensors. Shared tensors alone make one."""
        needed = {*self.op.meaning.positional, *self.tensors} - set(self._shared)
        return min((len(self.tensors.get(name, ())) for name in needed), default=1)

    def _never_given(self) -> list[str]:
        return [name for name in self.op.meaning.positional if name not in (*self.tensors, *self._shared)]

    def save(self, path: Path) -> None:
        calls = range(self.whole_calls())
        tensors = {f"{call}.{name}": values[call] for name, values in self.tensors.items() for call in calls}
        tensors |= {name: value.detach().cpu().contiguous().clone() for name, value in self._shared.items()}
        capture_file.write(path, Contents(tensors, Header(op=self.op.name, options=self.options)))


def _keep_outputs(recorder: Recorder, name: str, source: Any, hooks: contextlib.ExitStack) -> None:
    """Records the output of a module, or of several, as the argument `name`, until `hooks` is closed."""
    for module in source if isinstance(source, list | tuple) else [source]:
        if not isinstance(module, torch.nn.Module):
            raise CannotVerify(f"{name} must be a tensor or the module that gives it, not {type(module).__name__}")
        hooks.enter_context(module.register_forward_hook(lambda _module, _args, output: recorder.keep(name, output)))


@contextlib.contextmanager
def capture(op: str | Op, file: str | os.PathLike[str], /, *, calls: int = 8, **arguments: Any) -> Iterator[Recorder]:
    """Records the inputs of the op's first `calls` calls within this block into a safetensors `file`.

    What was recorded is saved even if the block raises.

    Args:
        op: A built-in op's name, or an `Op`.
        file: Where to save them.
        calls: How many calls to keep.
        **arguments: For each of the op's arguments, a module (or several) whose output it is, a tensor that all calls
            share, or an option's value.

    Yields:
        A recorder, which may also be called with the op's arguments.
    """
    recorder, path = Recorder(ops.load(op), arguments, calls), Path(file).absolute()
    disk.require_writable(path)
    with contextlib.ExitStack() as hooks:
        for name, source in arguments.items():
            if name not in recorder.options and not isinstance(source, Tensor | None):
                _keep_outputs(recorder, name, source, hooks)
        try:
            yield recorder
        finally:
            if recorder.whole_calls():
                recorder.save(path)
    if not recorder.whole_calls():
        missing = ", ".join(recorder._never_given()) or "whole call"
        raise CannotVerify(f"nothing was captured: the block gave no {missing}")
