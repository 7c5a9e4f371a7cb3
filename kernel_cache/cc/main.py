"""The start of `kcache-cc`, which repeats a command's last hit if it can, and else loads the rest."""

import time

from kernel_cache.cc.receipt import repeat_hit
from kernel_cache.inheritance import end, inherited_environment, signal

TYPE_CHECKING = False  # type checkers go by the name
if TYPE_CHECKING:
    from typing import NoReturn

# For a caller who has a Python and not the script: this, the folder that holds the package, a name and the arguments.
START = "import sys; sys.path.append(sys.argv[1]); from kernel_cache.cc.main import main; main(sys.argv[2:])"


def main(command_line: list[str]) -> "NoReturn":
    """The command line starts with the name by which kcache-cc was run."""
    started = time.monotonic() - time.process_time()
    environment = inherited_environment()
    try:
        if repeat_hit(command_line, environment, started):
            end(0)
        import gc  # noqa: PLC0415 (see `__init__.py`)
        import site  # noqa: PLC0415

        gc.disable()  # the process ends before its garbage matters
        site.main()
        from kernel_cache.cc.dispatch import dispatch  # noqa: PLC0415

        end(dispatch(command_line, environment, started))
    except KeyboardInterrupt:
        end(-signal.SIGINT)
