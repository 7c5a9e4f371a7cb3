"""What the tests share: sample kernels, child processes, servers and doubles of drivers."""
