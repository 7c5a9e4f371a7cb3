"""Triton. Each feature that the table names has a file of that name, and `manager.py` has the cache."""
