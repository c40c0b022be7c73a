"""The launches of `linear_cross_entropy`. The input is a matrix here, and has rows and columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fkverify.kernels import _host, _padding, _product
from fkverify.kernels._product import Blocking, ProductForm, blocks
from fkverify.kernels.cross_entropy import _launch as plain
from fkverify.kernels.cross_entropy._linear import _rows, _tiles
from fkverify.kernels.cross_entropy._linear._ranges import Ranges
from fkverify.kernels.cross_entropy._options import CallOptions

_TILE_ROWS = 128  # a multiple of every `Blocking`'s
_SLICE_BYTES = 17 << 20  # that a sliced product takes on Hopper
_SERIAL_ROWS = 2048  # in one step of a kernel that has one program: 8 for each of its threads
_CONCLUDED = (32, 32)  # tiles and rows in one step of `conclude_kernel`
_MOVED = (4, 512)  # rows and columns of a program of `move_rows_kernel`
_FINISHED = (32, _TILE_ROWS)  # classes and rows of a program of `from_terms_kernel`
_SUMMED = (4, 512)  # classes and rows in one step of `bias_gradient_kernel`


class LinearLossInputs(NamedTuple):
    x: Tensor  # [rows, hidden], with any strides
    weight: Tensor  # [classes, hidden], likewise
    target: Tensor  # int64 and contiguous
    bias: Tensor | None  # fp32 and contiguous
    class_weight: Tensor | None  # likewise
    options: CallOptions
    buffer_bytes: int | None


class Kept(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    order: Tensor
    state: Tensor
    parts: Tensor
    lodging: Tensor  # as large as the weight, or empty
    own: Tensor  # the terms of one range, or empty


def _keeps_terms(dtype: torch.dtype, options: CallOptions) -> bool:
    """16 bits are too few for fp32. The smoothing's share would need the cap's slope apart from the term."""
    return dtype != torch.float32 and not (options.softcap is not None and options.label_smoothing > 0)


def _pitch(x: Tensor) -> int:
    return _host.round_up(x.shape[0], _TILE_ROWS)


def _blocking(inputs: LinearLossInputs) -> Blocking:
    """The blocking of the logits. The backward pass must find the very same ones, and each tile's maximum."""
    options = inputs.options
    is_usual = inputs.bias is None and options.softcap is None and not options.label_smoothing
    sizes = inputs.x.shape[0], inputs.weight.shape[0]
    return _product.blocking_for(inputs.x, *sizes, options.backend if is_usual else "triton")


def _parts(inputs: LinearLossInputs) -> int:
    """How many numbers the tiles leave."""
    tiles = _host.ceil_div(inputs.weight.shape[0], _blocking(inputs).columns)
    return tiles * (4 if inputs.options.label_smoothing else 2) * _pitch(inputs.x)


def _ranges(inputs: LinearLossInputs, weight_learns: bool) -> Ranges:
    """By default, the whole takes twice the weight's size and four times the input's, as Liger takes half of that.

    The gradient of the weight, the input in order and its gradient in fp32 leave one of each for the rest.
    """
    (rows, hidden), classes, size = inputs.x.shape, inputs.weight.shape[0], inputs.x.element_size()
    hidden, buffer_bytes = _padding.size(hidden), inputs.buffer_bytes
    if buffer_bytes is None:
        left = (classes + rows) * hidden * size - _parts(inputs) * torch.float32.itemsize - _SLICE_BYTES
        buffer_bytes = max(left, classes * hidden * size // 2)
    may_lodge, tile = weight_learns and _keeps_terms(inputs.x.dtype, inputs.options), _blocking(inputs).columns
    return Ranges.of(classes, hidden, _host.round_up(rows, 16), tile, may_lodge, buffer_bytes // size)


def new_kept(inputs: LinearLossInputs, needs: list[bool]) -> Kept:
    x, options, trains = inputs.x, inputs.options, any(needs)
    ranges, pitch = _ranges(inputs, weight_learns=needs[1]), _pitch(x)
    return Kept(
        order=x.new_empty(_rows.ROW_AT.value + 2 * pitch, dtype=torch.int32),
        state=x.new_empty(plain.state_size(x.shape[0]), dtype=torch.float32),
        parts=x.new_empty(_parts(inputs), dtype=torch.float32),
        lodging=x.new_empty((ranges.classes if trains and ranges.lodged else 0, ranges.hidden)),
        own=x.new_empty((ranges.own if trains and _keeps_terms(x.dtype, options) else 0, ranges.pitch)),
    )


def _lodged(lodging: Tensor, ranges: Ranges) -> Tensor:
    return lodging.view(-1)[ranges.lodging_start :].view(ranges.lodged, ranges.pitch)


def _move_rows(source: Tensor, out: Tensor, order: Tensor, factor: Tensor | None = None) -> Tensor:
    (rows, columns), (height, width) = out.shape, _MOVED
    arguments = source, *source.stride(), out, order, factor, rows, source.shape[1], columns, height, width
    _host.launch(
        _rows.move_rows_kernel, (_host.ceil_div(rows, height) * _host.ceil_div(columns, width),), out, arguments
    )
    return out


class _Pass:
    """What the launches of one pass share."""

    def __init__(self, inputs: LinearLossInputs, kept: Kept) -> None:
        self.inputs, self.kept, self.blocking = inputs, kept, _blocking(inputs)
        (self.rows, hidden), self.classes, self.pitch = inputs.x.shape, inputs.weight.shape[0], _pitch(inputs.x)
        self.cap, self.smoothing = inputs.options.scalars(self.classes)
        self.is_smooth = inputs.options.label_smoothing > 0
        self.weight = _padding.rows(inputs.weight)
        self.x = _move_rows(inputs.x, inputs.x.new_empty((self.rows, _padding.size(hidden))), kept.order)
        self.labels = kept.order[_rows.ROW_AT.value + self.pitch :]

    def logits(self, first_class: int) -> tuple[Any, ...]:
        """The fields of a `_tiles.Logits`, but for the first."""
        weights, per_class = (self.inputs.class_weight, 1 / self.classes) if self.is_smooth else (None, None)
        return first_class, self.labels, self.inputs.bias, weights, self.pitch, self.cap, per_class

    def over_logits(self, classes: slice, epilogue: Any, out: Tensor | None, *extras: Tensor) -> None:
        """`epilogue` is one of `_tiles`."""
        product = (self.x,), (self.weight[classes],), ProductForm(counted="rows"), self.blocking
        if self.blocking.is_cute:
            twin = _product.cute("cross_entropy._linear").twin_of(epilogue, has_out=out is not None)
            numbers = classes.start, self.labels.data_ptr(), self.pitch, *map(Tensor.data_ptr, extras)
            _product.cute().launch(*product, twin, () if out is None else (out,), numbers, self.kept.order)
        else:
            outs = () if out is None else (blocks(out, self.blocking.piece, self.blocking.rows),)
            _product.launch(*product, epilogue, outs, (self.logits(classes.start), *extras), self.kept.order)


def forward(inputs: LinearLossInputs, kept: Kept, loss: Tensor) -> None:
    x, weight, target, _, class_weight, options, _ = inputs
    (rows, classes), pitch = (x.shape[0], weight.shape[0]), _pitch(x)
    arguments: tuple[Any, ...] = target, kept.order, rows, pitch, classes, options.ignore_index, _SERIAL_ROWS
    _host.launch(_rows.order_kernel, (1,), x, arguments, num_warps=8, sanitize_overflow=False)

    shared, ranges = _Pass(inputs, kept), _ranges(inputs, weight_learns=len(kept.lodging) > 0)
    target_logits, done = kept.state.new_empty(pitch), 0
    for terms in (_lodged(kept.lodging, ranges) if ranges.lodged else None, kept.own):
        if terms is not None and len(terms):
            own = slice(done, done := done + len(terms))
            shared.over_logits(own, _tiles.scan, terms.view(torch.float16), kept.parts, target_logits)
    if done < classes:
        shared.over_logits(slice(done, classes), _tiles.scan, None, kept.parts, target_logits)

    reduces, tiles = options.reduction != "none", _host.ceil_div(classes, shared.blocking.columns)
    arguments = (
        *(target, class_weight, kept.order, kept.parts, target_logits, kept.state),
        *(None if reduces else loss, rows, pitch, classes, options.ignore_index, tiles),
        *(shared.cap, shared.smoothing, float(options.lse_square_scale), shared.is_smooth, *_CONCLUDED),
    )
    _host.launch(_rows.conclude_kernel, (_host.ceil_div(rows, _CONCLUDED[1]),), x, arguments)
    if reduces:
        plain.reduce(target, class_weight, kept.state, loss, classes, options)


class _Backward(_Pass):
    """Takes the logits' gradient range by range, and gathers the three gradients that follow from it."""

    def __init__(self, inputs: LinearLossInputs, kept: Kept, d_loss: Tensor) -> None:
        super().__init__(inputs, kept)
        self.d_x: Tensor | None = None  # by place, in fp32, and still scaled
        upstream, step = plain.upstream(d_loss, kept.state)
        self.unscale, self.factors = kept.state.new_empty(1), kept.state.new_empty((4, self.pitch))
        arguments: tuple[Any, ...] = kept.order, kept.state, upstream, self.unscale
        largest = 2.0**15 if self.x.dtype == torch.float16 else 1.0  # the other dtypes have room below
        settings = step, self.rows, largest, _SERIAL_ROWS
        _host.launch(_rows.scale_kernel, (1,), self.x, (*arguments, *settings), num_warps=8)
        weights, sizes = inputs.class_weight if self.is_smooth else None, (step, self.rows, self.pitch)
        arguments = weights, *arguments, self.factors, *sizes, self.cap, self.smoothing, self.is_smooth, _TILE_ROWS
        _host.launch(_rows.factors_kernel, (self.pitch // _TILE_ROWS,), self.x, arguments)

    def from_terms(self, terms: Tensor, first_class: int, gradient: Tensor) -> None:
        (width, pitch), kept = terms.shape, self.kept
        tensors = terms.view(torch.float16), gradient, kept.order, kept.parts, self.factors, self.logits(first_class)
        grid = (_host.ceil_div(width, _FINISHED[0]) * _host.ceil_div(pitch, _FINISHED[1]),)
        _host.launch(_tiles.from_terms_kernel, grid, terms, (*tensors, width, pitch, self.blocking.columns, *_FINISHED))

    def add_to_d_x(self, gradient: Tensor, classes: slice) -> None:
        adds, form = self.d_x is not None, ProductForm(a_transposed=True, b_transposed=True, counted="rows")
        self.d_x = torch.empty_like(self.x, dtype=torch.float32) if self.d_x is None else self.d_x
        factors, backend = ((gradient[:, : self.rows],), (self.weight[classes],)), self.inputs.options.backend
        _product.multiply(*factors, form, self.d_x, backend, count=self.kept.order, adds=adds)

    def write_d_weight(self, gradient: Tensor, d_weight: Tensor) -> None:
        backend = self.inputs.options.backend
        factors, form = ((gradient[:, : self.rows],), (self.x,)), ProductForm(b_transposed=True, counted="depth")
        _product.multiply(*factors, form, d_weight, backend, count=self.kept.order, factor=self.unscale)

    def write_d_bias(self, gradient: Tensor, d_bias: Tensor) -> None:
        arguments = gradient, self.kept.order, self.unscale, d_bias, *gradient.shape, *_SUMMED
        _host.launch(_tiles.bias_gradient_kernel, (_host.ceil_div(len(gradient), _SUMMED[0]),), gradient, arguments)


def backward(
    inputs: LinearLossInputs, kept: Kept, d_loss: Tensor, needs: list[bool], may_return_kept: bool
) -> list[Tensor]:
    """The needed gradients among those of the input, the weight and the bias. The last is in fp32."""
    x, weight, (needs_x, needs_weight, needs_bias) = inputs.x, inputs.weight, needs
    ranges = _ranges(inputs, weight_learns=len(kept.lodging) > 0)
    shared = _Backward(inputs, kept, d_loss)
    is_last = not _host.graph_is_kept()  # or the terms must stay as they are
    d_bias = kept.state.new_empty(ranges.classes) if needs_bias else None
    d_weight = None
    if ranges.lodged and is_last and may_return_kept:
        d_weight = kept.lodging
    elif ranges.lodged or needs_weight:
        d_weight = x.new_empty((ranges.classes, ranges.hidden))

    def use(gradient: Tensor, classes: slice, steps: Any) -> None:
        if needs_x:
            shared.add_to_d_x(gradient, classes)
        if d_bias is not None:
            shared.write_d_bias(gradient, d_bias[classes])
        for step in steps if d_weight is not None and needs_weight else ():
            shared.write_d_weight(gradient[step], d_weight[classes][step])  # type: ignore[index]

    if ranges.lodged and d_weight is not None:
        shared.from_terms(_lodged(kept.lodging, ranges), 0, lodged := _lodged(d_weight, ranges))
        use(lodged, slice(0, ranges.lodged), ranges.steps())
    buffer = kept.own if is_last and len(kept.own) else x.new_empty((ranges.own, ranges.pitch))
    for classes in ranges.after_lodged():
        gradient = buffer[: classes.stop - classes.start]
        if classes.start == ranges.lodged and len(kept.own):
            shared.from_terms(kept.own, classes.start, gradient)
        else:
            shared.over_logits(classes, _tiles.differentiate, gradient, shared.factors)
        use(gradient, classes, [slice(None)])

    del shared.x  # so that d_x can take its memory
    d_x = None if shared.d_x is None else _move_rows(shared.d_x, _host.new_like(x), kept.order, shared.unscale)
    d_weight = _padding.undone(d_weight, weight.shape) if d_weight is not None and needs_weight else None
    return [gradient for gradient in (d_x, d_weight, d_bias) if gradient is not None]
