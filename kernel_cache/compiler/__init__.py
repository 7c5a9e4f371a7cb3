"""From source to pack: manifests, keys and toolchains.

- `manifest.py`, `batch.py`, `output.py`: Read a manifest, build its kernels, and write what a build system wants.
- `embed.py`, `embed_data.py`, `embedded_c/`, `prebuilt.py`: Write a C table, whose fixed code is in `embedded_c/`,
  also of kernels that are built already.
- `build.py`: Looks an invocation up through its record, or compiles it and makes one.
- `preprocess.py`: Hashes the headers of a source that a runtime compiles by itself.
- `sharing.py`, `inherited.py`: Which kernels share a compile, and what they take from a CMake project.
- `invocation.py`, `toolchains/`: What one run of a compiler is, and one file per compiler.
- `recording/`: From a watcher's events, or from a depfile, to a record.
- `dependencies/`: What a record says: names for paths, facts, and checking them on this host.
- `scratch.py`, `watch/`: Run a program, and watch its process tree from a process of its own.
"""
