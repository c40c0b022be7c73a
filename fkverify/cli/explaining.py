"""`fkverify explain`."""
