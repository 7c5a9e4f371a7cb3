"""kcache inside other tools.

This folder has the four modules that programs import, the CMake module and the setuptools plugin. Below it:

  - `start/`: Switching the adapters on, from `kcache.pth` or `activate`; the runtimes' own caches under the gate; and
    the survey for `doctor`.
  - `adapters/`: `table.py` has one row for each runtime, and each that is cached has a file or a folder. None imports
    another's.
  - `kit/`: `RuntimeHook`, `Scope` and `RuntimeCache`, on which adapters are written. It names no runtime.
"""
