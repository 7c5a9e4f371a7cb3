"""A named job: `decoder.py` lists on the remote what it uses, and `fetcher.py` fetches that ahead the next time."""
