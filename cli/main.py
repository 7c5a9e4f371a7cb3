"""The command group, and how errors become messages and exit codes."""

import atexit
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

import kernel_cache
from kernel_cache.errors import ArgumentError, KernelCacheError, explain_os_error, suggestion, without_passwords
from kernel_cache.stop_signals import Terminated, stopping_on_signals

from .output import complain

_Command = TypeVar("_Command", bound=Callable[..., Any])

# Each command's module, function and summary. A module is imported only when its command runs.
COMMANDS = {
    "ls": ("ls", "ls", "List the kernels in the cache and its layers, or elsewhere."),
    "show": ("show", "show", "Verify one kernel and describe it."),
    "verify": ("verify", "verify", "Check every kernel under each PATH, or in the cache."),
    "diff": ("diff", "diff", "Compare the kernels of two trees or bundles by content."),
    "reseal": ("reseal", "reseal", "Accept CPU kernels that strip or auditwheel has rewritten."),
    "run": ("run", "run", "Run a kernel and time it."),
    "build": ("build", "build", "Compile the kernels of MANIFEST that are not cached."),
    "explain": ("explain", "explain", "Say why kernels would miss, or why one was built."),
    "exec": ("exec", "exec_", "Run a program with its kernel builds in kcache."),
    "add": ("edit", "add", "Verify kernels and copy them into the cache."),
    "rm": ("edit", "rm", "Delete entries from the cache, or from a remote."),
    "export": ("share", "export", "Write the cache's entries as one ZIP file or image."),
    "import": ("share", "import_", "Verify and copy in a bundle's, wheel's or image's kernels."),
    "push": ("share", "push", "Copy the cache's entries to the remote."),
    "pull": ("share", "pull", "Verify the remote's entries and copy them in."),
    "keygen": ("share", "keygen", "Make a signing key, and print its public key."),
    "stats": ("stats", "stats", "Show the cache's size, hits and misses."),
    "prune": ("upkeep", "prune", "Delete old, surplus or damaged entries."),
    "clear": ("upkeep", "clear", "Delete every entry."),
    "config": ("configure", "config", "Show settings, or store them in the cache's directory."),
    "doctor": ("configure", "doctor", "Check the settings and the cache's directory."),
    "devices": ("devices", "devices", "List the devices here, and why other kinds are not."),
    "completion": ("completion", "completion", "Print the script that completes commands and kernel names."),
}


def _dir_option(**details: Any) -> Callable[[_Command], _Command]:
    text = "The cache directory. Default: $KCACHE_DIR, else kcache in $XDG_CACHE_HOME or ~/.cache."
    kind = click.Path(file_okay=False, readable=False)
    return click.option("--dir", "directory", type=kind, metavar="DIR", help=text, **details)


def _take_directory(context: click.Context, _option: click.Parameter, directory: str | None) -> None:
    """`--dir` may also follow the command."""
    if directory is not None:
        context.obj = directory


class _Commands(click.Group):
    """Imports a command when it runs, and turns its errors into a message and an exit status."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        module, function, _ = COMMANDS[name]
        command: click.Command = getattr(__import__(f"{__package__}.{module}", fromlist=[function]), function)
        if not any("--dir" in parameter.opts for parameter in command.params):
            _dir_option(expose_value=False, callback=_take_directory)(command)
        return command

    def resolve_command(self, context: click.Context, words: list[str]) -> Any:
        if words[0] not in COMMANDS and not words[0].startswith("-") and not context.resilient_parsing:
            context.fail(f"there is no command {words[0]!r}{suggestion(words[0], COMMANDS)}")
        return super().resolve_command(context, words)

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            for name, (_, _, summary) in COMMANDS.items():
                formatter.write(f"  {name:<12}{summary}\n")

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        with _hiding_passwords():
            return super().parse_args(context, words)

    def invoke(self, context: click.Context) -> Any:
        gc.set_threshold(100_000)  # collecting among so many new modules and keys takes a tenth of a warm build
        try:
            with stopping_on_signals(), _hiding_passwords():
                return super().invoke(context)
        except KernelCacheError as error:
            complain(str(error))
            context.exit(2 if isinstance(error, ArgumentError) else 1)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            complain(explain_os_error(error, "kcache"))
            context.exit(1)
        except KeyboardInterrupt as interrupt:
            context.exit(143 if isinstance(interrupt, Terminated) else 130)


@contextmanager
def _hiding_passwords() -> Iterator[None]:
    """click prints its own errors, and they repeat what was typed."""
    try:
        yield
    except click.ClickException as error:
        error.message = without_passwords(error.message)  # type: ignore[misc]
        raise


def _print_cmake_dir(context: click.Context, _option: click.Parameter, is_given: bool) -> None:
    if is_given and not context.resilient_parsing:
        click.echo(os.path.join(os.path.dirname(kernel_cache.__file__), "integrations", "cmake"))
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 80})
@_dir_option()
@click.option(
    "--cmake-dir",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_cmake_dir,
    help="Show the folder for CMake's kcache_DIR and exit.",
)
@click.version_option(kernel_cache.__version__, prog_name="kcache", message="%(prog)s %(version)s")
@click.pass_context
def main(context: click.Context, directory: str | None) -> None:
    """Compile each kernel once, and run exactly what was compiled.

    \b
    Examples:
      kcache verify rank_0/kernel_meta
      kcache build kernels.toml && kcache run add

    Exit status: 0 for success; 1 for damage, a difference, a miss or a failed build; 2 for a wrong call.
    """
    context.obj = directory
    atexit.register(gc.freeze)  # spares the interpreter its last collection
