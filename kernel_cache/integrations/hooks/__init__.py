"""What the adapters of all runtimes share. Start with `runtime_cache.py`."""
