import functools
import http.server
import json
import os
import re
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fkverify import Run
from fkverify.records import text
from fkverify.records.results import Finding, Gap
from fkverify.reporting import render

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.json"
MARKUP = '<img src=x onerror="document.title=1"> ``` `a|b` **c** [d](e) @f\n# g'


@pytest.fixture
def files(tmp_path):
    """An emulated run, and one from a GPU in which every name is markup."""
    run = Run.load(FORMAT_1)
    Run(
        environment={MARKUP: MARKUP},
        rows=[replace(row, device="NVIDIA H100") for row in run.rows]
        + [replace(run.rows[0], target=MARKUP, output=MARKUP)],
        findings=[Finding(MARKUP, MARKUP, MARKUP, None, MARKUP, MARKUP, notes=[MARKUP])],
        not_covered=[Gap(MARKUP, MARKUP, MARKUP, MARKUP)],
        audits=[replace(run.audits[0], kernel=MARKUP, notes=[MARKUP])],
        sweeps=[replace(run.sweeps[0], name=MARKUP)],
    ).save(tmp_path / "gpu.json")
    return FORMAT_1, tmp_path / "gpu.json"


def rendered(markdown):
    return MarkdownIt("commonmark").enable("table").render(markdown)


def test_markdown_has_every_section_and_keeps_text_as_text(files, tmp_path, command):
    assert command("report", *files, "-o", tmp_path / "report.md")[0] == 0
    page = rendered((tmp_path / "report.md").read_text())
    assert page.startswith("<h1>fkverify: <code>FAILED")
    assert re.findall("<h2>(.*?)<", page) == [
        "Findings",
        "Accuracy",
        "Errors",
        "Worst cases",
        "Sweeps",
        "Audit",
        "Not covered",
        "Environment",
    ]
    assert (
        "a|b" in page
        and "<code>NVIDIA H100</code> <code>bf16</code>" in page
        and "<code>emulated sm_90</code> <code>bf16</code>" in page
    )
    for html in (page, rendered(command("gate", *files)[1])):
        assert not re.search(r"img|\*\*c|@f|\[d\]|# g", re.sub(r"(?s)<code.*?</code>", "", html))


def test_each_replay_command_in_a_report_runs(tmp_path, command):
    command("report", FORMAT_1, "-o", tmp_path / "report.md")
    ids = set(re.findall(r"fkverify replay \S+ --only (\w+)", (tmp_path / "report.md").read_text()))
    assert len(ids) > 3 and {command("replay", FORMAT_1, "--only", each, "--device", "cpu")[0] for each in ids} == {
        0,
        1,
    }


def test_both_reports_and_the_comment_show_the_waived_share(tmp_path, command):
    run = Run.load(FORMAT_1)
    rows = [replace(row, elements=1000, waived=373, loose=0) for row in run.rows]
    replace(run, rows=rows).save(tmp_path / "run.json")
    for name in ("report.md", "report.html"):
        command("report", tmp_path / "run.json", "-o", tmp_path / name)
        assert text.share(0.373) in (tmp_path / name).read_text()
    assert text.share(0.373) in command("gate", tmp_path / "run.json")[1]


def test_an_unknown_kind_of_file(command, tmp_path):
    assert command("report", FORMAT_1, "-o", tmp_path / "report.pdf")[0] == 2


INSPECT = """<iframe src="report.html" width="400" height="800" style="border: 0"></iframe><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    first: page.body.firstElementChild.innerText,
    foreign: all("img, script, link").length + frames[0].performance.getEntriesByType("resource").length,
    bars: all("svg rect").filter((bar) => bar.getBoundingClientRect().height > 0).length,
    marked: all(".emulated").length,
    broken_links: all("a").filter((link) => !page.querySelector(link.hash)).length,
    scrolls_sideways: page.documentElement.scrollWidth > 400,
    shows_markup: page.body.textContent.includes("onerror="),
  });
};
</script>"""


@pytest.mark.needs("chromium")
def test_the_page_in_a_browser(files, tmp_path, command):
    command("report", *files, "-o", tmp_path / "report.html")
    (tmp_path / "inspect.html").write_text(INSPECT)
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/inspect.html"
        try:
            dom = subprocess.run(
                ["chromium", *flags, "--dump-dom", address], capture_output=True, text=True, timeout=120
            ).stdout
        finally:
            server.shutdown()
    seen = json.loads(re.search(r"<body>(\{.*\})", dom)[1])
    assert seen["first"].startswith("FAILED") and seen["bars"] > 50 and seen["marked"] > 3 and seen["shows_markup"]
    assert not (seen["foreign"] or seen["broken_links"] or seen["scrolls_sideways"])


def test_a_report_keeps_the_files_that_it_was_given():
    files = [("a.json", Run())]
    assert render.Report(files).files == files
