"""The targets and the options of a cross-entropy, whatever gives it its logits."""

from __future__ import annotations

import numpy as np

from fkverify.declaring import regimes
from fkverify.declaring.cases import Axis, Draft
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Argument, Role
from fkverify.declaring.regimes import Array
from fkverify.records.cases import Case, Recipe

OPTIONS = (
    Argument("weight", Role.PARAMETER, optional=True),
    Argument("ignore_index", Role.OPTION, default=-100),
    Argument("reduction", Role.OPTION, default="mean"),
    Argument("label_smoothing", Role.OPTION, default=0.0),
    Argument("softcap", Role.OPTION, default=None),
    Argument("lse_square_scale", Role.OPTION, default=0.0),
)
AXES = {
    "targets": Axis("values", ("random", "first", "last")),
    "weight": Axis("option", (None, "positive", "with zeros")),
    # The option, and which rows have it for their target.
    "ignore_index": Axis("option", ((-100, ""), (-100, "some"), (0, "some"), (-1, "some"), (-100, "all"))),
    "reduction": Axis("option", ("mean", "none", "sum")),
    "label_smoothing": Axis("option", (0.0, 0.1, 0.9, 1.0)),
    "softcap": Axis("option", (None, 30.0, 1.0, 50.3)),
    "lse_square_scale": Axis("option", (0.0, 1e-4, 0.3)),
}


def draft(choice: Choice, dtype: str, others: dict[str, Recipe], rows: int) -> Draft:
    """The draft of a loss's case. `others` are the tensors that make the logits."""
    ignore_index, ignored = choice["ignore_index"]
    regime = choice["targets"] + (f", {ignored} ignored" if ignored else "")
    tensors = others | {"target": Recipe.of([rows], "int64", regime)}
    if choice["weight"]:
        tensors["weight"] = Recipe.of([choice["classes"]], dtype, choice["weight"])
    named = ("reduction", "label_smoothing", "softcap", "lse_square_scale")
    options = {"ignore_index": ignore_index, **{name: choice[name] for name in named}}
    return Draft(tensors=tensors, outputs={"loss": [rows] if choice["reduction"] == "none" else []}, options=options)


def draw(case: Case, rng: np.random.RandomState, classes: int, position: str | None = None) -> Array:
    """A class for every row, ignored or not. A `position` overrides the case's."""
    recipe = case.tensors["target"]
    position = position or recipe.values.partition(", ")[0]
    target = rng.randint(0, classes, recipe.shape[0])  # in every case, so that what follows does not depend on it
    return np.full(recipe.shape[0], 0 if position == "first" else classes - 1) if position != "random" else target


def fill(case: Case, rng: np.random.RandomState, target: Array, classes: int) -> dict[str, Array]:
    """The target with its ignored rows, and the classes' weights."""
    values = {"target": target}
    if ignored := case.tensors["target"].values.partition(", ")[2]:
        skipped = np.arange(len(target)) % 3 == 1 if ignored == "some ignored" else True
        values["target"] = np.where(skipped, case.options["ignore_index"], target)
    if "weight" in case.tensors:
        share_of_zeros = 0.3 if case.tensors["weight"].values == "with zeros" else 0
        positive = abs(regimes.spread(rng, (classes,), low=0.125, high=4))
        values["weight"] = regimes.sprinkle(rng, positive, [0.0], share_of_zeros)
    return values
