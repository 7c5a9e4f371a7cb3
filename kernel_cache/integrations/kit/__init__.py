"""What all adapters are written on. Start with `runtime_hook.py` and `runtime_cache.py`."""
