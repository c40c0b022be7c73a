"""What torch.compile does to each kernel of ours: nothing."""

import pytest
import torch

import fkverify
from fkverify import ops, targets
from fkverify.emulation.ir import ttir
from fkverify.emulation.ir.offsets import narrow_offsets
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.hooks import unlisted
from fkverify.hooks.architecture import ARCHITECTURES
from fkverify.hooks.dispatch import TorchDispatchMode, tree_leaves, tree_map_only
from fkverify.properties.subjects import KERNELS, marks, require_runnable
from fkverify.records import profiles
from fkverify.running import devices, dry_run
from fkverify.running.arena import zeroed_allocations
from fkverify.running.storing import context

pytestmark = pytest.mark.accuracy
each_kernel = pytest.mark.parametrize(("op", "target"), [pytest.param(*each, marks=marks(*each)) for each in KERNELS])


@pytest.fixture
def device():
    torch.compiler.reset()
    where = devices.load()
    # Inductor would start a pool of compilers in each xdist worker, and our ops leave it nothing to compile.
    with where.active(), unlisted.one_compiler_thread():
        yield where.torch


def calls(op, target, device):
    """Three calls that differ in their sizes and in every float option."""
    require_runnable(op, target)
    op = ops.load(op)
    target = targets.load(op, target)
    space = Space(op, target.options, "bf16", profiles.load("quick"), 0)
    for step in range(3):
        sizes = {name: axis.base + 3 * step for name, axis in space.axes.items() if axis.kind == "size"}
        options = {name: axis.values[1:] for name, axis in space.axes.items() if axis.kind == "option"}
        options = {name: values for name, values in options.items() if values}  # which the target takes
        floats = {name: values[step % len(values)] for name, values in options.items() if isinstance(values[0], float)}
        case = space.case(space.usual({**space.option_combinations()[-1], **sizes, **floats}))
        values = {name: tensor.to(device) for name, tensor in materialise(op, case).items()}
        for name in case.requires_grad:
            values[name].requires_grad_()
        yield target.function, *target.bind(op, case, values)


def architectures(op, target):
    op = ops.load(op)
    return list(op.catalogue.cute_architectures if target in op.catalogue.cute else ARCHITECTURES)


def forward_and_backward(function, inputs, options):
    outputs = tree_leaves(function(*inputs, **options))
    leaves = [each for each in inputs if each.requires_grad]
    return [*outputs, *(torch.autograd.grad(outputs[0], leaves, outputs[0].detach()) if leaves else ())]


def assert_proved(run):
    """Others' kernels may lack one mode of torch.compile. Ours may not."""
    run.assert_ok()
    assert not run.not_covered


@each_kernel
def test_no_fp64(op, target):
    """Our kernels' floats take one path on every architecture, so only Hopper gets every combination of options.

    Under `quick` the architectures are shared out among the kernels, as a check's cases are among its dtypes.
    """
    require_runnable(op, target, compile_only=True)
    names = architectures(op, target)
    if context.profile == "quick":
        names = [names[KERNELS.index((op, target)) % len(names)]]
    else:
        assert_proved(fkverify.audit(op, target, arch="sm_90"))
        names.remove("sm_90")
    if names:
        assert_proved(fkverify.audit(op, target, arch=names, profile="quick"))


@each_kernel
def test_one_graph_gives_the_eager_bits(op, target, device):
    compiled = None
    for function, inputs, options in calls(op, target, device):
        compiled = compiled or torch.compile(function, fullgraph=True, dynamic=True)  # a graph break is an error
        wanted, got = (forward_and_backward(each, inputs, options) for each in (function, compiled))
        assert [torch.equal(*pair) for pair in zip(wanted, got, strict=True)] == [True] * len(wanted)


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fkverify":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@each_kernel
def test_opcheck(op, target, device):
    function, inputs, options = next(calls(op, target, device))
    with OurOps() as seen:
        forward_and_backward(function, inputs, options)
    assert seen.calls
    for index, (custom_op, args) in enumerate(seen.calls):
        # Only the forward op is differentiable.
        args = tree_map_only(torch.Tensor, torch.Tensor.detach, args) if index else args
        with zeroed_allocations():  # it compares the buffers that are kept for the backward pass, unused parts and all
            torch.library.opcheck(custom_op, args)


@pytest.mark.parametrize(
    ("op", "target"), [each for each in KERNELS if each[1] not in ops.load(each[0]).catalogue.cute]
)
def test_offsets_are_64_bit(op, target):
    op = ops.load(op)
    target = targets.load(op, target)
    space = Space(op, target.options, "bf16", profiles.load("quick"), 0)
    odd = [
        {f"{name} layout": "transposed" for name in op.meaning.positional},
        {f"{op.meaning.positional[0]} layout": "sliced"},
    ]
    with fkverify.emulate():
        sizes = [{}, {name: 3 for name, axis in op.cases.axes.items() if axis.kind == "size"}, *op.cases.large]
        cases = [space.case(space.usual({**size, **layout})) for size in sizes for layout in ({}, *odd)]
        kernels = {each.key(): each for case in cases for each in dry_run.launched(op, target, case)}
        assert kernels and not [line for each in kernels.values() for line in narrow_offsets(ttir.parse(each.ttir()))]
