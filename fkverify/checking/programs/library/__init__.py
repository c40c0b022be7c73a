"""`fkverify run --compare`: a library's own tests become the examples on which its kernels are verified."""
