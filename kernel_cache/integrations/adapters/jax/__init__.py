"""JAX. Its one feature is in `programs.py`."""
