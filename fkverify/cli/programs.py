"""`fkverify run`."""
