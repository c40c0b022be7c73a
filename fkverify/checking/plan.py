"""What a check is to run: the dtypes that the target takes, and the cases of each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from fkverify.checking import tempering
from fkverify.checking.judge import Judge
from fkverify.declaring.choice import Choice, Extent
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify, unknown
from fkverify.generating.space import Space
from fkverify.records import dtypes
from fkverify.records.cases import Case
from fkverify.records.profiles import Profile
from fkverify.records.results import DIGEST_RANGE, Check
from fkverify.storing import journal


def wanted_dtypes(op: Op, wanted: object) -> list[str]:
    """Of one dtype or several, in any spelling. None is all of the op's."""
    if wanted is None:
        return list(op.meaning.dtypes)
    given = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    names = list(dict.fromkeys(map(dtypes.parse, given)))
    for name in names:
        if name not in op.meaning.dtypes:
            raise CannotVerify(unknown(f"dtype of {op.name}", name, op.meaning.dtypes))
    return names


@dataclass(frozen=True)
class Part:
    """One dtype of a plan. Its cases are either generated from `choices` or `captured`."""

    space: Space
    choices: list[Choice] = field(default_factory=list)
    captured: list[Case] = field(default_factory=list)

    def cases(self) -> list[Case]:
        return [*map(self.space.case, self.choices), *self.captured]

    def small_cases(self) -> list[Case]:
        return [self.space.case(choice) for choice in self.choices if choice.extent in (Extent.CAPPED, Extent.SAMPLE)]


@dataclass(frozen=True, kw_only=True)
class Plan:
    judge: Judge
    op_source: str
    profile: Profile
    seed: int
    shard: int
    shards: int
    dtypes: list[str]
    captured: list[Case]  # if there are any, none is generated

    def space(self, dtype: str) -> Space:
        judge = self.judge
        return Space(judge.op, judge.target.options, dtype, self.profile, self.seed, on_gpu=not judge.device.emulated)

    def part(self, dtype: str, taken: list[str]) -> Part:
        """`taken` are the dtypes that will run, among which `quick` deals its cases."""
        space, mine = self.space(dtype), slice(self.shard, None, self.shards)
        if self.captured:
            return Part(space, captured=[case for case in self.captured if case.dtype == dtype][mine])
        if dtype in taken:
            stand_ins = journal.current().once(("stand-ins", dtype), lambda: tempering.stand_ins(self.judge, space))
            dealt_among = tuple(name for name in space.op.meaning.dtypes if name in taken)
            space = replace(space, dealt_among=dealt_among, stand_ins=stand_ins)
        return Part(space, choices=space.choices()[mine])

    def record(self, part: Part) -> Check:
        judge, digests = self.judge, [case.digest() for case in part.cases()]
        return Check(
            op=judge.op.name,
            target=judge.target.name,
            dtype=part.space.dtype,
            device=judge.device.label,
            op_source=self.op_source,
            target_source=judge.target.source,
            budget=judge.budget.name,
            profile=self.profile.name,
            seed=self.seed,
            shard=self.shard,
            shards=self.shards,
            cases=len(digests),
            digest=sum(digests) % DIGEST_RANGE,
        )
