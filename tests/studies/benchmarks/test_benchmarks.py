import xml.etree.ElementTree as ET

import pytest
import torch

from fkverify.studies.benchmarks import Measurement, plots
from fkverify.studies.benchmarks.timing import Timing


def result(size):
    timings = {name: Timing(size * factor, 1, 2, 3, 4, 0) for name, factor in (("ours", 1), ("<peer>", 2))}
    errors = {name: {"out": {"max_ulp": 0.5, "relative_rms": 1e-3}} for name in timings}
    return Measurement(
        "op", f"{size} rows", "bf16", "tokens", size, size / 2, timings, errors, {"quack": "not installed"}
    )


def test_a_missing_peer_is_shown():
    assert "quack: missing: not installed" in str(result(8))


def test_the_plots(tmp_path):
    plots.write([result(8), result(64)], tmp_path)
    for name in ("speed-against-error.svg", "time-against-size.svg"):
        assert {"ours", "<peer>"} <= set(ET.parse(tmp_path / name).getroot().itertext())


def test_without_a_gpu_it_says_so(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, _, error = command("bench")
    assert code == 2 and "needs a GPU" in error


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("import torch", "not a benchmark's file"),
        ('{"format": 1, "checks": []}', "not a benchmark's file"),
        ('{"format": 1, "ceilings": {}, "results": []}', "needs a GPU"),
        ("", "needs a GPU"),
    ],
)
def test_it_replaces_no_file_but_a_benchmarks(command, monkeypatch, tmp_path, content, words):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (path := tmp_path / "figures.json").write_text(content)
    code, _, error = command("bench", "--json", path)
    assert code == 2 and words in error and path.read_text() == content


@pytest.mark.gpu
def test_it_writes_figures_and_plots(command, tmp_path):
    assert command("bench", "mlp", "--json", tmp_path / "bench.json")[0] == 0
    assert {each.name for each in tmp_path.iterdir()} == {"bench.json", "speed-against-error.svg"}
