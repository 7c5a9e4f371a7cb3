"""The parts with which `local_store.py` changes the cache's directory."""
