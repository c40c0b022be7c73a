"""`fkverify compare`."""
