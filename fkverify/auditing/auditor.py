"""Audits one function for several architectures, and gathers the results into a run."""

from __future__ import annotations

import importlib.util
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fkverify import ops
from fkverify.auditing import examine, observe
from fkverify.auditing.examine import Examined, Fault
from fkverify.auditing.inductor_view import InductorView
from fkverify.errors import CannotVerify, one_line
from fkverify.files import sources
from fkverify.hooks.architecture import Architecture
from fkverify.hooks.inductor import Generated
from fkverify.hooks.launches import Specialised
from fkverify.ir.assembly import Assembly
from fkverify.records.results import Audited, Finding, Gap, Lossy
from fkverify.records.runs import Run
from fkverify.running import reach
from fkverify.running.dry_run import Invocation

_VIEWS = {"launch": "launched with fp64 floats", "inductor": "under this torch.compile", "ptx": "in its PTX"}


def _largest(values: list[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _examine_launch(kernel: Specialised) -> Examined:
    floats = [name for name, _, value in kernel.runtime_arguments() if isinstance(value, float)]
    return examine.launched(kernel, floats)


class Auditor:
    def __init__(self, run: Run, op: str, target: str) -> None:
        self.run, self.subject = run, (op, target)
        self._inductor = InductorView(self.gap)
        self._sightings: dict[tuple[str, Fault], dict[str, None]] = defaultdict(dict)
        self._faults: dict[tuple[str, str, str], Fault] = {}

    def gap(self, what: str, reason: str, blocking: bool = False) -> None:
        self.run.add_gap(Gap(*self.subject, what, reason, blocking=blocking))

    def _examine(self, architecture: Architecture, view: str, jobs: list[Callable[[], Examined]]) -> None:
        def attempt(job: Callable[[], Examined]) -> Examined | None:
            try:
                return job()
            except Exception as error:
                self.gap(f"a kernel for {architecture.name}", f"it does not compile: {one_line(error)}", blocking=True)
                return None

        # LLVM and ptxas run without the GIL. AMD's code generator sets global options, and xdist fills the cores.
        alone = architecture.is_amd or "PYTEST_XDIST_WORKER" in os.environ
        with ThreadPoolExecutor(1 if alone else min(4, os.cpu_count() or 1)) as pool:
            self.record(architecture, view, list(filter(None, pool.map(attempt, jobs))))

    def record(self, architecture: Architecture, view: str, results: list[Examined]) -> None:
        for name in dict.fromkeys(result.kernel for result in results):
            variants = [result for result in results if result.kernel == name]
            plain, widened = [each.plain for each in variants], [each.widened for each in variants if each.widened]
            lossy: dict[tuple[str, str], Lossy] = {}
            for use in sorted((use for each in plain for use in each.lossy), key=lambda use: use.count):
                lossy[use.where, use.instruction] = use
            self.run.audits.append(
                Audited(
                    *self.subject,
                    name,
                    architecture.name,
                    view,
                    len(variants),
                    max(each.f64 for each in plain),
                    _largest([each.registers for each in plain]),
                    _largest([each.spill_bytes for each in plain]),
                    _largest([each.f64 for each in widened]),
                    _largest([each.registers for each in widened]),
                    [lossy[key] for key in sorted(lossy)],
                    list(dict.fromkeys(note for each in variants for note in each.notes)),
                )
            )
            told = set()
            for each in variants:
                for fault in each.faults:
                    # Inductor compiles a copy, so the line is taken from the launch, which comes first.
                    fault = self._faults.setdefault((name, fault.kind, fault.argument or fault.where), fault)
                    if fault not in told:
                        told.add(fault)
                        how = _VIEWS[view] if fault.kind == "fp64" else view
                        self._sightings[name, fault][f"{architecture.name}, {how}{_figures(each)}"] = None

    def add_cute(self, source: str, architecture: Architecture) -> None:
        """Kernels of ours in CuTe DSL. Their scalars are declared fp32, so any fp64 at all is a fault."""
        if architecture.is_amd:
            self.gap(architecture.name, "CuTe DSL compiles for NVIDIA GPUs only")
            return
        results = []
        for name, text, cubin in sources.load(source)(architecture.name):
            assembly = Assembly.read(text, cubin)
            faults = [Fault("fp64", "", "its PTX", "has fp64 instructions", "declare its scalars Float32")]
            results.append(Examined(name, assembly, faults=faults if assembly.f64 else []))
        if not results:
            self.gap(architecture.name, "the CuTe DSL kernel is not for this architecture")
        self.record(architecture, "ptx", results)

    def add(self, function: Callable[..., Any], invocations: list[Invocation], architecture: Architecture) -> None:
        """Both views of one architecture. The caller has entered `observe.as_if_on(architecture)`."""
        try:
            seen = observe.eager(function, invocations, architecture)
        except CannotVerify:
            raise
        except Exception as error:
            self.gap(architecture.name, f"the call raised {one_line(error)}", blocking=True)
            return
        ours = set(filter(ops.is_ours, seen.opaque))
        for op in ops.behind(ours):
            # An op of ours that launched no Triton kernel may have run one in CuTe DSL.
            may_have = any(each.on_gpu for each in invocations) and importlib.util.find_spec("cutlass")
            for source in (
                dict.fromkeys(op.catalogue.cute.values())
                if may_have and self.subject[1] not in op.catalogue.ours
                else ()
            ):
                self.add_cute(source, architecture)
        for name in sorted(seen.opaque - ours):
            self.gap(f"the op {name}", "it launches no Triton kernel, so the audit cannot see inside it", blocking=True)
        if not seen.kernels and not ours and (unseen := reach.why_unseen(function)):
            self.gap(architecture.name, unseen, blocking=True)
        self._examine(architecture, "launch", [partial(_examine_launch, each) for each in seen.kernels.values()])

        def examine_generated(generated: Generated) -> Examined:
            kernel = generated.specialise(architecture.target)
            if not generated.is_users:
                return examine.generated(kernel, seen.has_fp64)
            return examine.launched(kernel, [name for name, kind, _ in kernel.runtime_arguments() if kind == "fp64"])

        found = self._inductor.kernels(function, invocations, seen)
        if found is None:
            return
        self._examine(architecture, "inductor", [partial(examine_generated, each) for each in found])
        copied = {each.name for each in found}
        for audited in self.run.audits:
            if audited.arch == architecture.name and audited.view == "launch" and audited.kernel not in copied:
                audited.notes.append(
                    "Inductor did not see it (a custom op, a graph break or another path), so its launches were audited"
                )
        if not (seen.kernels or copied or ours):
            self.gap(architecture.name, "no kernel was launched or generated, so nothing was proved", blocking=True)

    def finish(self) -> None:
        for (kernel, fault), sightings in self._sightings.items():
            cause = f"`{fault.argument}` typed fp64 " if fault.argument else ""
            message = f"kernel {kernel}: {cause}{fault.what}, first at {fault.where}"
            op, target = self.subject
            notes = [f"fix: {fault.fix}", *sightings]
            self.run.findings.append(Finding(fault.kind, op, kernel, None, message, target, notes=notes))


def _figures(examined: Examined) -> str:
    before, after = examined.plain, examined.widened
    if after is None:
        return f": {before.f64} f64 instructions" if before.f64 else ""
    return f": f64 instructions {before.f64} -> {after.f64}, registers {before.registers} -> {after.registers}"
