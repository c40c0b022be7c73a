"""The pytest plugin: the `accuracy` marker, the `--fk-` options, and a closing table.

It loads in every pytest run of whoever installs fkverify, so it imports nothing heavy until a check has been made.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pytest

from fkverify.cli.plugin.session import SessionRecorder
from fkverify.cli.plugin.watcher import Watcher
from fkverify.cli.plugin.workers import Workers
from fkverify.errors import CannotVerify
from fkverify.records import architectures
from fkverify.running.storing import context

if TYPE_CHECKING:
    from argparse import Namespace

    from fkverify.reporting.known import Known
    from fkverify.running.storing.run_file import RunFile

_PROFILES = ("quick", "ci", "deep")
_RUN_FILE: pytest.StashKey[RunFile] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fkverify")
    group.addoption("--fk-json", metavar="FILE", help="write what the `accuracy` tests measured to this run file")
    group.addoption("--fk-profile", metavar="|".join(_PROFILES), help="the profile of checks that name none")
    group.addoption(
        "--fk-arch", action="append", default=[], metavar="ARCH", help="emulate this GPU in checks that name no device"
    )
    group.addoption("--fk-known", metavar="FILE", help="a TOML file of findings that fail no test")


def _claim_run_file(config: pytest.Config, options: Namespace) -> None:
    """Claims the run file. From here on, whatever ends the process, the file is not an earlier run's."""
    if not options.fk_json or options.collectonly or options.help or options.version or _RUN_FILE in config.stash:
        return
    from fkverify.running.storing.run_file import RunFile

    try:
        config.stash[_RUN_FILE] = RunFile(config.invocation_params.dir / options.fk_json)
    except CannotVerify as error:
        raise pytest.UsageError(f"--fk-json: {error}") from None
    config.add_cleanup(config.stash[_RUN_FILE].close)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Claims the run file before an unknown option or a broken conftest.py ends the run."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _claim_run_file(early_config, early_config.known_args_namespace)


def _known_findings(config: pytest.Config) -> list[Known]:
    if not config.option.fk_known:
        return []
    from fkverify.reporting import known

    try:
        return known.load(config.invocation_params.dir / config.option.fk_known)
    except CannotVerify as error:
        raise pytest.UsageError(f"--fk-known: {error}") from None


def _emulated_architectures(config: pytest.Config) -> list[str]:
    try:
        return [architectures.load(name).name for name in config.option.fk_arch]
    except CannotVerify as error:
        raise pytest.UsageError(f"--fk-arch: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "accuracy: a numerical-accuracy check; its results go into --fk-json")
    is_worker = hasattr(config, "workerinput")
    if not is_worker:
        _claim_run_file(config, config.option)
    if config.option.fk_profile not in (None, *_PROFILES):  # argparse would stop before the file is claimed
        raise pytest.UsageError(f"--fk-profile must be one of {', '.join(_PROFILES)}, not {config.option.fk_profile!r}")
    previous, context.profile = context.profile, config.option.fk_profile
    config.add_cleanup(lambda: setattr(context, "profile", previous))
    earlier, context.architectures = context.architectures, _emulated_architectures(config)
    config.add_cleanup(lambda: setattr(context, "architectures", earlier))
    if config.pluginmanager.hasplugin("xdist"):
        config.pluginmanager.register(Workers(config), "fkverify-workers")
    watcher = Watcher(_known_findings(config))
    config.pluginmanager.register(watcher, "fkverify-watcher")
    if not is_worker and not config.option.collectonly:
        recorder = SessionRecorder(config, file=config.stash.get(_RUN_FILE, None), watcher=watcher)
        config.pluginmanager.register(recorder, "fkverify-recorder")
