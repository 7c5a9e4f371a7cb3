"""What this machine is, as far as a key or a binary depends on it."""
