"""Each module here has `workloads(sweep)`, and is a choice of `fkverify bench`."""
