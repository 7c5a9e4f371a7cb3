"""Numba. Its one feature is in `functions.py`."""
