"""One adapter for each runtime that kcache goes under. Start with `table.py`."""
