"""The accuracy suite: `pytest -m accuracy`, or `pytest --pyargs fkverify.properties` once installed."""
