"""The parts of the pytest plugin, whose hooks are in `fkverify.pytest_plugin`. Nothing here imports torch."""
