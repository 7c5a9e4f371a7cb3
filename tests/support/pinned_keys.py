"""The digest of each kind of key in a cache, with fixed inputs in the place of those that follow the host.

A key's label and the names of its fields are hashed. To tidy one would make every bundle miss, and fail no other test.
"""

import json

from kernel_cache import KernelKey
from kernel_cache.store.key import DETAILS


def pinned_digests(cache_folder, same_everywhere=()):
    """Return the start of each label's digest. Only the fields that are `same_everywhere` keep their values."""
    digests = {}
    for path in cache_folder.glob("*.info"):
        label, fields = path.stem.rpartition("_")[0], json.loads(path.read_text())["fields"]
        if label.startswith("triton_key_"):  # its label has Triton's version, and a miss of it compiles nothing
            continue
        fields.pop(DETAILS, None)  # they are no part of the hash
        fixed = {name: value if name in same_everywhere else type(value).__name__ for name, value in fields.items()}
        digests[label] = KernelKey(label, fixed).digest[:12]
    return digests
