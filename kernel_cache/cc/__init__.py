"""`kcache-cc`: caching a compiler command that some other build system has made up.

The script `kcache-cc` starts `main.py`. A repeated hit runs only that, `receipt.py`, `answers.py` and `restore.py`.
These import nothing that is slow to import, not even `os` or `typing`, since Python's start is most of such a hit.
"""
