"""Plots of benchmark results: speed against error, and time against size."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from fkverify.records.files import disk

if TYPE_CHECKING:
    from fkverify.studies.benchmarks import Measurement

Points = Mapping[str, tuple[float, float]]  # contender: (microseconds, error)
_OURS, _PEERS = ("#0b5cad", "#3f9be0", "#7fc4c0", "#1b8a5a"), ("#d1620a", "#7b7b7b", "#8e5bb5", "#b8a000", "#c23b5a")
_MARKERS = "osD^vP*X"
_ULPS_WITHOUT_CANCELLATION = 100


def _panels(titles: Sequence[str], path: Path) -> Iterator[Any]:
    """Yields the axes for each title, and then saves the figure."""
    across = min(3, len(titles))
    down = math.ceil(len(titles) / across)
    figure = Figure(figsize=(4.6 * across if across > 1 else 7, 3.5 * down), layout="constrained")
    for at, title in enumerate(titles, 1):
        axes = figure.add_subplot(down, across, at, xscale="log", yscale="log")
        axes.set_title(title, fontsize=9)
        axes.grid(color="#e4e4e4", linewidth=0.6)
        yield axes
        axes.legend(
            fontsize=7, loc="best" if across > 1 else "center left", bbox_to_anchor=None if across > 1 else (1, 0.5)
        )
    file = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fkverify"}):  # the same file for the same figures
        figure.savefig(
            file, format=path.suffix[1:], metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )
    disk.write_bytes(path, file.getvalue())


def _styles(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    groups = (
        ([name for name in names if "ours" in name], _OURS),
        ([name for name in names if "ours" not in name], _PEERS),
    )
    colours = {name: palette[at % len(palette)] for group, palette in groups for at, name in enumerate(group)}
    return {
        name: {"label": name, "color": colours[name], "marker": _MARKERS[at % len(_MARKERS)]}
        for at, name in enumerate(names)
    }


def speed_against_error(panels: Mapping[str, Points], path: Path, in_ulps: Container[str] = ()) -> None:
    """Lower left is better. Errors are relative RMS, but for the panels `in_ulps`."""
    for axes, (title, points) in zip(_panels(list(panels), path), panels.items(), strict=True):
        for name, style in _styles(list(points)).items():
            axes.plot(*points[name], linestyle="none", markersize=7, alpha=0.85, **style)
        times, errors = zip(*points.values(), strict=True)
        axes.set(xlabel="GPU time, us", ylabel="max ULP" if title in in_ulps else "relative RMS error", xscale="linear")
        axes.set(xlim=(0, 1.08 * max(times)), ylim=(max(min(errors), 1e-12) / 1.6, max(*errors, 1e-12) * 1.6))
        axes.locator_params(axis="x", nbins=5)


def time_against_size(results: Sequence[Measurement], path: Path) -> None:
    series: dict[str, list[Measurement]] = defaultdict(list)
    for result in results:
        series[f"{result.op}, {result.dtype}, by {result.series}"].append(result)
    for axes, group in zip(_panels(list(series), path), series.values(), strict=True):
        for name, style in _styles(list(dict.fromkeys(name for result in group for name in result.timings))).items():
            measured = [(result.size, result.timings[name].gpu_us) for result in group if name in result.timings]
            axes.plot(*zip(*measured, strict=True), markersize=3.5, linewidth=1.2, **style)
        axes.plot([each.size for each in group], [each.floor_us for each in group], "k:", linewidth=1, label="floor")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_ylabel("GPU time, us")


def write(results: Sequence[Measurement], folder: Path) -> None:
    """Writes the plots.

    Against speed, each op and dtype shows its usual size among the workloads that have the most contenders.
    """
    groups: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for result in results:
        groups[result.op, result.dtype].append(result)
    panels, in_ulps = {}, set()
    for group in groups.values():
        fullest = [each for each in group if len(each.timings) == max(len(other.timings) for other in group)]
        result = fullest[len(fullest) // 2 if fullest[0].series else 0]
        title = f"{result.op}, {result.label}, {result.dtype}"
        worst = {
            key: {name: max(each[key] for each in errors.values()) for name, errors in result.errors.items()}
            for key in ("max_ulp", "relative_rms")
        }
        if result.timings and max(worst["max_ulp"].values()) < _ULPS_WITHOUT_CANCELLATION:
            in_ulps.add(title)
        error = worst["max_ulp" if title in in_ulps else "relative_rms"]
        panels[title] = {name: (timing.gpu_us, error[name]) for name, timing in result.timings.items()}
    if shown := {title: points for title, points in panels.items() if points}:
        speed_against_error(shown, folder / "speed-against-error.svg", in_ulps)
    if swept := [each for each in results if each.series]:
        time_against_size(swept, folder / "time-against-size.svg")
