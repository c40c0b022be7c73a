import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fkverify
from fkverify import Run
from fkverify.records.files import sources

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "target", "budget", "code"),
    [
        ("rms_norm", "liger", "strict", 0),
        ("rms_norm", "liger_as_llama", "strict", 1),
        ("softmax", "liger", "relaxed", 0),
        ("geglu", "liger", "relaxed", 0),
    ],
)
def test_ligers_kernels(name, target, budget, code):
    pytest.importorskip("liger_kernel")
    file, options = EXAMPLES / f"{name}.py", {"profile": "quick", "dtypes": "bf16", "shard": (0, 4)}
    options |= {"contract": f"{file}:ONCE"} if name == "geglu" else {}
    run = fkverify.check(f"{file}:{name.upper()}", f"{file}:{target}", budget=budget, **options)
    assert run.exit_code == code, run


def test_the_outside_repository_is_gated(tmp_path):
    repository = shutil.copytree(EXAMPLES / "outside", tmp_path / "outside")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment = {
        **clean,
        "PATH": path,
        "PYTHONPATH": str(ROOT),
        "FK_PROFILE": "quick",
        "FK_TESTS": "-p fkverify.pytest_plugin",
    }

    def run(*command):
        return subprocess.run(command, cwd=repository, env=environment, capture_output=True, text=True)

    done = run("bash", ROOT / ".github/gate.sh")
    assert done.returncode == 0, done.stdout
    results = Run.load(repository / "fkverify-results/run.json")
    assert results.audits and {row.op for row in results.rows} == {"l2_normalize"}
    kernel = repository / "my_kernels.py"
    kernel.write_text(kernel.read_text().replace("values * inverse", "values * inverse.to(tl.float16)"))
    replayed = run(sys.executable, "-m", "fkverify", "replay", "fkverify-results/run.json")
    assert replayed.returncode == 1 and "ULP, budget" in replayed.stdout, replayed.stderr


def test_real_tensors():
    pytest.importorskip("liger_kernel")
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    runs = sources.load(f"{EXAMPLES / 'real_tensors.py'}:main")()
    assert {key for key, run in runs.items() if run.ok} == {("swiglu", "ours"), ("cross_entropy", "ours")}
