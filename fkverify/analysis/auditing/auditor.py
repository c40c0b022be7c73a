"""Audits one function for several architectures, and gathers the results into a run."""

from __future__ import annotations

import importlib.util
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fkverify import ops
from fkverify.analysis.auditing import examine, observe
from fkverify.analysis.auditing.examine import AuditFault, Examined
from fkverify.analysis.auditing.inductor_view import InductorView
from fkverify.emulation.ir.assembly import Assembly
from fkverify.errors import CannotVerify, one_line
from fkverify.hooks.architecture import Architecture
from fkverify.hooks.inductor import Generated
from fkverify.hooks.launches import Specialised
from fkverify.records.files import sources
from fkverify.records.profiles import PROFILES, Profile
from fkverify.records.results import Audited, Finding, Gap, Lossy
from fkverify.records.runs import Run
from fkverify.running import cores, reach
from fkverify.running.dry_run import Invocation

_VIEWS = {"launch": "launched with fp64 floats", "inductor": "under this torch.compile", "ptx": "in its PTX"}
_MOST_THREADS = 4  # Triton's front end runs one at a time, so more would wait for it
_QUICK_CUTE_VARIANTS = 2  # `ours_cute` gives the two that differ most first
_UNSEEN_BY_INDUCTOR = (
    "Inductor did not see it (a custom op, a graph break or another path), so its launches were audited"
)


def _largest(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _lossy_uses(assemblies: list[Assembly]) -> list[Lossy]:
    """Each instruction of each line once, with its count in the variant that has the most."""
    uses = sorted((use for assembly in assemblies for use in assembly.lossy), key=lambda use: use.count)
    most_frequent = {(use.where, use.instruction): use for use in uses}  # the last one stays
    return [most_frequent[key] for key in sorted(most_frequent)]


def _figures(examined: Examined) -> str:
    before, after = examined.plain, examined.widened
    if after is None:
        return f": {before.f64} f64 instructions" if before.f64 else ""
    return f": f64 instructions {before.f64} -> {after.f64}, registers {before.registers} -> {after.registers}"


def _float_arguments(kernel: Specialised) -> list[str]:
    return [name for name, _, value in kernel.runtime_arguments() if isinstance(value, float)]


def _first_and_unclear(variants: Iterable[Specialised], count: float) -> Iterator[Specialised]:
    """The first `count` variants of each kernel, and the others whose IR shows that they may have a fault."""
    seen = Counter[str]()
    for variant in variants:
        name = variant.kernel.__name__
        if seen[name] < count or not examine.is_clear(variant, _float_arguments(variant)):
            yield variant
        seen[name] += 1


def _examine_generated(generated: Generated, architecture: Architecture, eager_has_fp64: bool) -> Examined:
    """Inductor's output holds kernels that it wrote, and copies of the user's with their floats retyped."""
    kernel = generated.specialise(architecture.target)
    if not generated.is_users:
        return examine.generated(kernel, eager_has_fp64)
    return examine.launched(kernel, [name for name, kind, _ in kernel.runtime_arguments() if kind == "fp64"])


class Auditor:
    """The audit of one target.

    Call `add` or `add_cute` for each architecture, and then `finish`, which makes one finding of each fault.
    It reads the IR of every launch, and assembles as many as the profile says.
    """

    def __init__(self, run: Run, op: str, target: str, profile: Profile = PROFILES["deep"]) -> None:
        self.run, self.op, self.target, self._profile = run, op, target, profile
        self._inductor = InductorView(self.gap)
        # By kernel and fault: the architectures and views in which it showed, as an ordered set.
        self._sightings: dict[tuple[str, AuditFault], dict[str, None]] = defaultdict(dict)
        self._first_seen: dict[tuple[str, str, str], AuditFault] = {}

    def gap(self, what: str, reason: str, blocking: bool = False) -> None:
        self.run.add_gap(Gap(op=self.op, target=self.target, what=what, reason=reason, blocking=blocking))

    def _examine(self, architecture: Architecture, view: str, jobs: list[Callable[[], Examined]]) -> None:
        def attempt(job: Callable[[], Examined]) -> Examined | None:
            try:
                return job()
            except Exception as error:
                self.gap(f"a kernel for {architecture.name}", f"it does not compile: {one_line(error)}", blocking=True)
                return None

        # LLVM and ptxas run without the GIL. AMD's code generator sets global options.
        with ThreadPoolExecutor(1 if architecture.is_amd else min(_MOST_THREADS, cores.available())) as pool:
            self.record(architecture, view, list(filter(None, pool.map(attempt, jobs))))

    def record(self, architecture: Architecture, view: str, results: list[Examined]) -> None:
        """Adds one entry for each kernel, however many variants of it were compiled."""
        for kernel in dict.fromkeys(result.kernel for result in results):
            variants = [result for result in results if result.kernel == kernel]
            plain = [variant.plain for variant in variants]
            widened = [variant.widened for variant in variants if variant.widened]
            audited = Audited(
                op=self.op,
                target=self.target,
                kernel=kernel,
                arch=architecture.name,
                view=view,
                variants=len(variants),
                f64=max(assembly.f64 for assembly in plain),
                registers=_largest(assembly.registers for assembly in plain),
                spill_bytes=_largest(assembly.spill_bytes for assembly in plain),
                f64_if_widened=_largest(assembly.f64 for assembly in widened),
                registers_if_widened=_largest(assembly.registers for assembly in widened),
                lossy=_lossy_uses(plain),
                notes=list(dict.fromkeys(note for variant in variants for note in variant.notes)),
            )
            self.run.audits.append(audited)
            self._note_faults(architecture, view, variants)

    def _note_faults(self, architecture: Architecture, view: str, variants: list[Examined]) -> None:
        """Notes each fault once, with the figures of the first variant that has it."""
        noted = set()
        for variant in variants:
            for fault in variant.faults:
                # Inductor compiles a copy, so the line is taken from the launch, which comes first.
                fault = self._first_seen.setdefault((variant.kernel, fault.kind, fault.argument or fault.where), fault)
                if fault not in noted:
                    noted.add(fault)
                    how = _VIEWS[view] if fault.kind == "fp64" else view
                    self._sightings[variant.kernel, fault][f"{architecture.name}, {how}{_figures(variant)}"] = None

    def add_cute(self, source: str, architecture: Architecture) -> None:
        """Audits kernels of ours in CuTe DSL. Their scalars are declared fp32, so any fp64 at all is a fault."""
        if architecture.is_amd:
            self.gap(architecture.name, "CuTe DSL compiles for NVIDIA GPUs only")
            return
        any_fp64 = AuditFault(
            kind="fp64", argument="", where="its PTX", what="has fp64 instructions", fix="declare its scalars Float32"
        )
        results = []
        variants = sources.load(source)(architecture.name)
        for name, ptx, cubin in itertools.islice(variants, _QUICK_CUTE_VARIANTS if self._profile.abridged else None):
            assembly = Assembly.read(ptx, cubin)
            results.append(Examined(kernel=name, plain=assembly, faults=[any_fp64] if assembly.f64 else []))
        if not results:
            self.gap(architecture.name, "the CuTe DSL kernel is not for this architecture")
        self.record(architecture, "ptx", results)

    def _add_cute_behind(self, custom_ops: set[str], invocations: list[Invocation], architecture: Architecture) -> None:
        """An op of ours that launched no Triton kernel may have run one in CuTe DSL."""
        for op in ops.behind(custom_ops):
            could_run_cute = any(call.on_gpu for call in invocations) and importlib.util.find_spec("cutlass")
            # A backend that is audited by its own name is only that backend.
            if could_run_cute and self.target not in op.catalogue.ours:
                for source in dict.fromkeys(op.catalogue.cute.values()):
                    self.add_cute(source, architecture)

    def add(self, function: Callable[..., Any], invocations: list[Invocation], architecture: Architecture) -> None:
        """Audits both views of one architecture. The caller has entered `observe.as_if_on(architecture)`."""
        try:
            eager = observe.eager(function, invocations, architecture)
        except CannotVerify:
            raise
        except Exception as error:
            self.gap(architecture.name, f"the call raised {one_line(error)}", blocking=True)
            return
        our_ops = set(filter(ops.is_ours, eager.opaque))
        self._add_cute_behind(our_ops, invocations, architecture)
        for name in sorted(eager.opaque - our_ops):
            self.gap(f"the op {name}", "it launches no Triton kernel, so the audit cannot see inside it", blocking=True)
        if not eager.kernels and not our_ops and (reason := reach.why_unseen(function)):
            self.gap(architecture.name, reason, blocking=True)
        launched = _first_and_unclear(eager.kernels.values(), self._profile.assembled)
        self._examine(
            architecture, "launch", [partial(examine.launched, kernel, _float_arguments(kernel)) for kernel in launched]
        )

        generated = self._inductor.kernels(function, invocations, eager)
        if generated is None:
            return
        jobs: list[Callable[[], Examined]] = [
            partial(_examine_generated, kernel, architecture, eager.has_fp64) for kernel in generated
        ]
        self._examine(architecture, "inductor", jobs)
        copied = {kernel.name for kernel in generated}
        for audited in self.run.audits:
            if audited.arch == architecture.name and audited.view == "launch" and audited.kernel not in copied:
                audited.notes.append(_UNSEEN_BY_INDUCTOR)
        if not (eager.kernels or copied or our_ops):
            self.gap(architecture.name, "no kernel was launched or generated, so nothing was proved", blocking=True)

    def finish(self) -> None:
        for (kernel, fault), sightings in self._sightings.items():
            cause = f"`{fault.argument}` typed fp64 " if fault.argument else ""
            finding = Finding(
                kind=fault.kind,
                op=self.op,
                target=self.target,
                output=kernel,
                case=None,
                message=f"kernel {kernel}: {cause}{fault.what}, first at {fault.where}",
                notes=[f"fix: {fault.fix}", *sightings],
            )
            self.run.findings.append(finding)
