"""Reaching a remote. `remote.py` says what one must do, `registry.py` lists the kinds, and each kind has a file."""
