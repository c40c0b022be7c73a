"""Tells a misspelt selector from the name of something that another run checks.

One budget or known-findings file may serve many ops, so a name that this run lacks is not wrong for that alone.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping

from fkverify.errors import CannotVerify, unknown

# Shorter names are often one letter apart on purpose: geglu and reglu, d_q and d_k.
_SHORTEST_WITH_A_TYPO = 6
declared_ops: set[str] = set()  # the name of every `Op` made in this process


def _same_letters(name: str, other: str) -> bool:
    """Whether they differ only in order or separators, as swigul and cross-entropy do from the right names."""
    return sorted(filter(str.isalnum, name)) == sorted(filter(str.isalnum, other))


def _one_typo(name: str, other: str) -> bool:
    """Whether one letter is missing, extra or wrong. Another digit is a version, and no typo."""
    changes = [
        (name[start:end], other[other_start:other_end])
        for action, start, end, other_start, other_end in difflib.SequenceMatcher(None, name, other).get_opcodes()
        if action != "equal"
    ]
    if len(changes) != 1 or max(len(name), len(other)) < _SHORTEST_WITH_A_TYPO:
        return False
    return all(len(letters) <= 1 and not letters.isdigit() for letters in changes[0])


def _is_misspelt(name: str, right_names: Iterable[str]) -> bool:
    return any(_same_letters(name, right) or _one_typo(name, right) for right in right_names)


def require_known(
    where: str, selectors: Mapping[str, list[str]], checked: Mapping[str, Collection[str]], other_ops: Iterable[str]
) -> None:
    """Raises `CannotVerify` for a misspelt op or output.

    `checked` has the outputs of each op at hand. `other_ops` are known to exist, but their outputs are unknown.
    """
    outputs_of = {op.lower(): {name.lower() for name in names} for op, names in checked.items()}
    existing = {*outputs_of, *(name.lower() for name in other_ops)}
    for op in selectors.get("op", ()):
        if op not in existing and (_is_misspelt(op, outputs_of) or any(_same_letters(op, name) for name in existing)):
            raise CannotVerify(
                f"{where}: {unknown('op', op, existing)}. "
                f'If it is an op of yours, start the file with other_ops = ["{op}"]'
            )
    selected = selectors.get("op", list(outputs_of))
    outputs = {name for op in selected for name in outputs_of.get(op, ())}
    all_are_at_hand = "op" in selectors and all(outputs_of.get(op) for op in selected)
    for output in selectors.get("output", ()):
        if output not in outputs and (all_are_at_hand or _is_misspelt(output, outputs)):
            advice = "" if all_are_at_hand else ". If it is another op's, give it an entry that names that op alone"
            raise CannotVerify(f"{where}: {unknown('output', output, outputs)}{advice}")
