"""Directories of kernels: reading them, and using one as a cache. Start with `tiers.py`."""
