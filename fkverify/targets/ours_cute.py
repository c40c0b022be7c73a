"""Our CuTe DSL kernels, compiled for the audit with no GPU. Each function yields (name, PTX, cubin).

A quick audit takes only the first two variants, so those are the ones that differ most.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from fkverify.errors import CannotVerify
from fkverify.hooks.architecture import load as load_architecture
from fkverify.hooks.launches import cached
from fkverify.kernels import _host
from fkverify.kernels._host import FLOATS, cute_module
from fkverify.kernels._product import CUTE_FUSED, CUTE_PLAIN, ProductForm
from fkverify.kernels.router import _dispatch


def _kernels_of(folder: str) -> Any:
    module = cute_module(folder)
    if isinstance(module, str):
        raise CannotVerify(f'auditing a CuTe DSL kernel needs `pip install ".[cute]"`: {module}')
    return module


_cross_entropy, _router, _swiglu = map(_kernels_of, ("cross_entropy", "router", "swiglu"))
_product, _mlp, _linear = map(_kernels_of, ("_product", "mlp", "cross_entropy._linear"))


@cache
def _sources() -> list[tuple[Path, bytes]]:
    return [(path, path.read_bytes()) for path in sorted(Path(_host.__file__).parent.rglob("*.py"))]


def _assembled(build: partial[Any], architecture: str) -> tuple[str, bytes]:
    """A variant is compiled once for as long as our kernels' sources and the DSL stay the same."""
    known_by = _sources(), metadata.version("nvidia-cutlass-dsl"), build.func.__module__, build.args, architecture
    ptx, cubin = json.loads(cached("audited.json", lambda: json.dumps(_compiled(build, architecture)), *known_by))
    return ptx, bytes.fromhex(cubin)


def _compiled(build: Callable[[str], Any], architecture: str) -> tuple[str, str]:
    name = load_architecture(architecture).compile_target
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # the DSL writes where it stands
        build(f"--gpu-arch {name} --keep-ptx --keep-cubin --generate-line-info --dump-dir {folder}")
        (ptx,), (cubin,) = Path(folder).rglob("*.ptx"), Path(folder).rglob("*.cubin")
        return ptx.read_text(), cubin.read_bytes().hex()


def swiglu(architecture: str) -> Iterator[tuple[str, str, bytes]]:
    for dtype, is_usual in (*((dtype, False) for dtype in FLOATS), (FLOATS[1], True)):  # the usual one only omits
        for name, inputs in (("swiglu_forward", 2), ("swiglu_backward", 3)):
            yield name, *_assembled(partial(_swiglu.build, dtype, inputs, is_usual, architecture), architecture)


def cross_entropy(architecture: str) -> Iterator[tuple[str, str, bytes]]:
    """The forward, backward and fused passes are one kernel. Other architectures use Triton's."""
    if architecture == "sm_90":
        smoothings = (False, False), (True, False), (True, True)
        all_off, *between, all_on = itertools.product(FLOATS, (False, True), smoothings)
        for dtype, capped, smoothing in (all_off, all_on, *between):
            variant = _cross_entropy.LossVariant(dtype, capped, *smoothing)
            yield "cross_entropy_row", *_assembled(partial(_cross_entropy.build, variant), architecture)


def _products(architecture: str, *kinds: tuple[Any, ...]) -> Iterator[tuple[str, str, bytes]]:
    """Each of `kinds` is the fields of a `ProductVariant` after the dtype. Other architectures use Triton's."""
    for dtype, kind in itertools.product(FLOATS[1:], kinds) if architecture == "sm_90" else ():
        yield "product", *_assembled(partial(_product.build, _product.ProductVariant(dtype, *kind)), architecture)


def gated_mlp(architecture: str) -> Iterator[tuple[str, str, bytes]]:
    """Without the projections or the activations, an epilogue only omits their stores."""
    transposed = ProductForm(b_transposed=True)
    return _products(
        architecture,
        (ProductForm(paired=True), CUTE_FUSED, 1, _mlp.StoreActivations(keeps=True)),
        (transposed, CUTE_FUSED, 1, _mlp.StoreGradients(activates=True)),
        (transposed, CUTE_PLAIN, 2, _product.RoundedStore()),
        (ProductForm(), CUTE_PLAIN, 1, _product.RoundedStore()),
        (ProductForm(a_transposed=True, b_transposed=True), CUTE_PLAIN, 1, _product.RoundedStore()),
    )


def linear_cross_entropy(architecture: str) -> Iterator[tuple[str, str, bytes]]:
    logits = ProductForm(counted="rows"), CUTE_FUSED, 1
    return _products(
        architecture,
        (*logits, _linear.ScanLogits(keeps=True)),
        (ProductForm(a_transposed=True, b_transposed=True, counted="rows"), CUTE_PLAIN, 1, _product.WideStore()),
        (*logits, _linear.DifferentiateLogits()),
        (ProductForm(b_transposed=True, counted="depth"), CUTE_PLAIN, 1, _product.RoundedStore()),
    )


def _router_gemm(terms: int, architecture: str) -> Iterator[tuple[str, str, bytes]]:
    """Every tiling that the reference shape reaches. Other architectures use the Triton twin."""
    if architecture == "sm_90":
        tilings = (_dispatch.tiling("cute", 2**power, 128, 6144, terms) for power in range(5, 16))
        for shape in dict.fromkeys((each.tokens, each.experts, each.paired) for each in tilings):
            yield "router_gemm", *_assembled(partial(_router.build, terms, *shape), architecture)


router_two_terms, router_three_terms = partial(_router_gemm, 2), partial(_router_gemm, 3)
