"""The steps of action.yml, run as a runner would, with a `gh` that keeps a pull request's comments in a file."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
GH = """\
import json, os, pathlib, subprocess, sys
store, arguments = pathlib.Path("comments.json"), sys.argv[1:]
comments, after = json.loads(store.read_text()), lambda flag: arguments[arguments.index(flag) + 1]
assert os.environ["GH_TOKEN"] == "let-me-comment"
if arguments[:3] == ["pr", "view", "7"]:
    subprocess.run(["jq", "-r", after("--jq")], input=json.dumps({"comments": comments}), text=True, check=True)
elif arguments[:3] == ["pr", "comment", "7"]:
    body = pathlib.Path(after("--body-file")).read_text()
    comments.append({"body": body, "viewerDidAuthor": True, "url": f"pull/7#issuecomment-{len(comments)}"})
else:
    number = int(after("PATCH").removeprefix("repos/me/mine/issues/comments/"))
    comments[number]["body"] = pathlib.Path(after("--field").removeprefix("body=@")).read_text()
store.write_text(json.dumps(comments))
"""
HEAD = f"""\
import os, pathlib, pytest
from fkverify import Run
from fkverify.running.storing import recording
pytestmark = pytest.mark.accuracy

def test_passes():
    with recording.recorded(run := Run(), None):
        run.sweeps = Run.load({str(ROOT / "tests/data/format-1.json")!r}).sweeps
"""


class Runner:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        (folder / "bin/gh").write_text(f"#!{sys.executable}\n{GH}")
        (folder / "bin/gh").chmod(0o755)
        (folder / "pytest.ini").write_text("[pytest]\naddopts = -p fkverify.pytest_plugin")
        self.keep([])

    def keep(self, comments):
        (self.folder / "comments.json").write_text(json.dumps(comments))

    def comments(self):
        return json.loads((self.folder / "comments.json").read_text())

    def step(self, number, job="accuracy", matrix="null", **inputs):
        values = {f"inputs.{name}": inputs.get(name, each["default"]) for name, each in ACTION["inputs"].items()}
        values |= {"github.workflow": "ci", "github.job": job, "toJSON(matrix)": matrix}
        values["github.event.pull_request.number"] = "7"
        step = ACTION["runs"]["steps"][number]
        environment = {
            "PATH": os.pathsep.join([str(self.folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_REPOSITORY": "me/mine",
            **{name: re.sub(r"\$\{\{ (.*?) }}", lambda m: values[m[1]], text) for name, text in step["env"].items()},
        }
        command = ["bash", "-ec", step["run"]]
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)

    def comment(self, verdict, token="let-me-comment", **settings):
        (self.folder / "fkverify-results").mkdir(exist_ok=True)
        (self.folder / "fkverify-results/comment.md").write_text(verdict)
        return self.step(1, token=token, **settings)


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path)


def test_every_line_of_tests_counts(runner):
    (runner.folder / "test_one.py").write_text(HEAD)
    (runner.folder / "test_two.py").write_text(HEAD + "def test_fails(): assert 1 == 2")
    done = runner.step(0, tests="test_one.py\n-q test_two.py\n")
    assert done.returncode == 1 and "FAIL  test_two.py::test_fails" in done.stdout


def test_only_the_commenting_step_has_the_token(runner):
    (runner.folder / "test_one.py").write_text(HEAD)
    assert runner.step(0, token="let-me-comment").returncode == 0
    tests, comment = ACTION["runs"]["steps"]
    assert "token" not in json.dumps(tests).lower() and "!cancelled()" in comment["if"]


@pytest.mark.parametrize(("options", "status"), [("", 2), ("-n1 --dist loadgroup", 1)])
def test_a_test_process_that_ends_with_0_does_not_pass(runner, options, status):
    (runner.folder / "test_one.py").write_text(HEAD + "def test_leaves(): os._exit(0)")
    assert runner.step(0, tests=options).returncode == status


@pytest.mark.needs("jq")
def test_each_job_keeps_one_comment_and_touches_no_other(runner):
    runner.comment("first")
    (ours,) = runner.comments()
    copied = {**ours, "viewerDidAuthor": False, "url": "pull/7#issuecomment-1"}
    coverage = {"body": "coverage: 90%", "viewerDidAuthor": True, "url": "pull/7#issuecomment-2"}
    runner.keep([ours, copied, coverage])
    runner.comment("another job", job='gpu" -->')
    runner.comment("another leg", matrix='{"torch": "2.11"}')
    runner.comment("second")
    verdicts = [each["body"].rpartition("\n")[2] for each in runner.comments()]
    assert verdicts == ["second", "first", "coverage: 90%", "another job", "another leg"]


def test_a_token_that_may_not_comment_is_a_warning(runner):
    done = runner.comment("passed", token="read-only")
    assert done.returncode == 0 and "::warning::" in done.stdout and not runner.comments()


@pytest.mark.needs("actionlint")
def test_actionlint_accepts_the_workflows_and_their_use_of_the_action():
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    done = subprocess.run(["actionlint", *workflows], cwd=ROOT, capture_output=True, text=True)
    assert workflows and done.returncode == 0, done.stdout + done.stderr
