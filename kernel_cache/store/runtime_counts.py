"""The counts of each runtime: `.kcache/runtimes.json`, whose names are a runtime, a dot and a counter.

They have a file of their own, since any adapter can add names, and each insert reads the main one.
A repeated hit of kcache-cc comes here, so this imports only what is quick to import.
"""

from kernel_cache.store.counters_file import CountersFile

_LONGEST_RUNTIME = 40


def runtimes_file(directory: str) -> CountersFile:
    return CountersFile(directory, "runtimes.json")


def counter_of(runtime: str, counter: str) -> str:
    """Return the name in that file, where a runtime has only ASCII letters, digits, `-` and `_`."""
    letters = [each if each.isascii() and (each.isalnum() or each == "-") else "_" for each in runtime]
    return f"{''.join(letters[:_LONGEST_RUNTIME])}.{counter}"
