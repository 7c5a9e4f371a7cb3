"""Directories of kernels: reading them, and using one as a cache. Start with `tiers.py`.

  - `cache.py`, `meta.py`: `KernelCache` and `KernelMeta`, which check arguments and hand the work on.
  - `command_cache.py`, `passing.py`, `outages.py`: What the many short processes of a build need: one fetcher, one wait
    for a dead remote, and their counts.
  - `transfer/`: Export, import, push and pull, with bundles, images and remotes.
  - `reseal.py`: Records the new hash of a library that a packaging tool has rewritten.
  - `catalog/`: What a directory, a bundle or a remote holds, and the one way to choose among it.
  - `fetch_ahead/`, `right_of_way.py`: Recording what a named job uses, and fetching that ahead of the job but behind
    what it waits for.
  - `tiers.py`, `reservation.py`: The order of a hit and of a miss, and what a caller holds while it builds.
  - `query.py`, `source_builds.py`: The two ways to ask for an entry: by its key, or through a record of what a build
    read.
  - `waiting.py`: The one loop that waits for a lock or for a lease.
  - `lookup.py`, `rebuilt.py`: Read memory, the directory and the layers; under `recache`, only what this job has built.
  - `local_store.py`, `local/`: Change the directory: publishing, locks, eviction and pruning.
  - `remote_chain.py`, `remote_store.py`, `remotes/`: Ask the remotes in order, and verify and upload entries. Below
    that, one file per kind of server moves bytes.
  - `trees/`: Reads, lists, verifies, compares and searches a folder or a ZIP file.
  - `formats/`: Each stored format, beside its parser.

A hit runs through `cache.py`, `tiers.py`, `lookup.py` and `pack/read_fast.py`. That reader handles only entries that
kcache wrote and nobody has touched; `pack/read.py` reads everything else and words the errors.
"""
