"""Another name for `fkverify.dry_run.launched`."""

from fkverify.dry_run import launched

__all__ = ["launched"]
