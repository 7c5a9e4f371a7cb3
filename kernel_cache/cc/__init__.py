"""`kcache-cc`: caching a compiler command that some other build system has made up.

The script `kcache-cc` starts `main.py`. A repeated hit runs only that, `receipt.py`, `answers.py` and `restore.py`.
These import nothing that is slow to import, not even `os` or `typing`, since Python's start is most of such a hit.

A build could tell `kcache-cc` from the compiler in these ways:

  - `kcache-cc` starts through `/bin/sh`, as the commands of Make and Ninja do. dash drops a variable whose name no
    shell takes, and resets its own, such as `IFS`. It also complains of a working folder that was deleted, and does not
    start with an `OPTIND` that is no number or a limit of very few descriptors.
  - Its Python ignores `PYTHONPATH` and the like, which the compiler still gets. So kcache and its libraries must be
    installed, and not only on that path. Python does not start if stdin is a folder.
  - The compiler gets the default actions for `SIGCHLD`, `SIGPIPE` and `SIGXFSZ`. On a miss it also has a `TMPDIR` of
    its own, and variables that turn other caches off. A wrapper may run again, to be asked what it does.
"""
