"""The words in which a watcher reports. An event is one of these actions and a path, unless it says otherwise."""

import os

READ = "read"
RUN = "run"
LOOK = "look"  # asked whether the path exists, or what it is
FOLLOW = "follow"  # asked where a symbolic link leads
LIST = "list"
IMPORT = "import"  # Python listed a folder to find a module
WRITE = "write"  # made or replaced the file, whatever it held
APPEND = "append"
REMOVE = "remove"
ALIAS = "alias"  # made a symbolic link: its path, a NUL, and where it leads
CONNECT = "connect"  # a socket's path, or nothing for a network address
VARIABLE = "variable"  # `NAME=value`, as a program was given it
DESCRIPTOR = "descriptor"  # used one that the command was handed: its number, with no mode if it is /dev/null
DOUBT = "doubt"  # did something that cannot be followed, in words

# A relative path is reported as the folder that it starts from, this, and the path as it was spelt.
FROM_FOLDER = "/.//./"
# A program looks for these paths to say that only what it reads between them is part of the compile.
START_MARK, END_MARK = "/kcache-compile-starts", "/kcache-compile-ends"
# The watcher itself looks for this one, after the command's last call.
LAST_MARK = "/kcache-watching-ends"


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Return what changes whenever a file's contents do, or another file takes its place."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
