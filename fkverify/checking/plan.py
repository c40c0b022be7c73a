"""What a check is to run: the dtypes that the target takes, and the cases of each."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fkverify.checking import harsh_values
from fkverify.checking.judge import Judge
from fkverify.declaring.choice import Choice, Extent
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify, unknown
from fkverify.generating.space import Space
from fkverify.records import dtypes
from fkverify.records.cases import Case
from fkverify.records.contracts import PROMISING
from fkverify.records.files import codec
from fkverify.records.profiles import Profile
from fkverify.records.results import DIGEST_RANGE, Check
from fkverify.running.storing import journal


def wanted_dtypes(op: Op, wanted: object) -> list[str]:
    """Our names for one dtype or several, in any spelling. None is all of the op's."""
    if wanted is None:
        return list(op.meaning.dtypes)
    names = dtypes.parse_all(wanted)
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
    """All that a check was asked to do."""

    judge: Judge
    op_source: str = ""
    profile: Profile
    seed: int
    shard: int = 0
    shards: int = 1
    dtypes: list[str]
    captured: list[Case] = field(default_factory=list)  # if there are any, none is generated
    declaration: Declaration | None = None  # of a comparison, in place of `op_source`
    promises_strides: bool = False  # whether the user's own contract says so

    def space(self, dtype: str) -> Space:
        judge = self.judge
        subject = judge.op, judge.target.options, dtype
        return Space(
            *subject,
            self.profile,
            self.seed,
            on_gpu=not judge.device.emulated,
            contract=judge.contract,
            promises_strides=self.promises_strides,
        )

    def part(self, dtype: str, taken: list[str], configurations: int = 1) -> Part:
        """This shard's cases in one dtype.

        `taken` are the dtypes that will run, among which `quick` shares out its cases.
        """
        space, mine = self.space(dtype), slice(self.shard, None, self.shards)
        if self.captured:
            return Part(space, captured=[case for case in self.captured if case.dtype == dtype][mine])
        if dtype in taken:
            milder_values = journal.current().once(
                ("milder values", dtype), lambda: harsh_values.milder_values(self.judge, space)
            )
            running_dtypes = tuple(name for name in space.op.meaning.dtypes if name in taken)
            space = replace(
                space, running_dtypes=running_dtypes, milder_values=milder_values, configurations=configurations
            )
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
            contract=None if judge.contract == PROMISING else codec.encode(judge.contract),
            comparison=self.declaration.record() if self.declaration else None,
        )
