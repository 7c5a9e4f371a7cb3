"""The command group, and how errors become messages and exit codes."""

import atexit
import gc
import os
from typing import Any

import click

import kernel_cache

# Each command's module, function and summary. A module is imported only when its command runs.
COMMANDS = {
    "ls": ("ls", "ls", "List the kernels in a directory, a bundle or the cache."),
    "show": ("show", "show", "Verify one kernel and describe it."),
    "verify": ("verify", "verify", "Check every kernel under each PATH, or in the cache."),
    "run": ("run", "run", "Run a kernel and time it."),
    "build": ("build", "build", "Compile the kernels of MANIFEST that are not cached."),
    "explain": ("explain", "explain", "Say why kernels would miss, or why one was built."),
    "exec": ("exec", "exec_", "Run a program with Triton's cache in kcache."),
    "add": ("edit", "add", "Verify kernels and copy them into the cache."),
    "rm": ("edit", "rm", "Delete entries from the cache."),
    "export": ("share", "export", "Write the cache's entries as one ZIP file."),
    "import": ("share", "import_", "Verify a bundle's or wheel's kernels and copy them in."),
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


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        module, function, _ = COMMANDS[name]
        command: click.Command = getattr(__import__(f"{__package__}.{module}", fromlist=[function]), function)
        return command

    def resolve_command(self, context: click.Context, words: list[str]) -> Any:
        if words[0] not in COMMANDS and not words[0].startswith("-") and not context.resilient_parsing:
            from kernel_cache.errors import suggestion

            context.fail(f"there is no command {words[0]!r}{suggestion(words[0], COMMANDS)}")
        return super().resolve_command(context, words)

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            for name, (_, _, summary) in COMMANDS.items():
                formatter.write(f"  {name:<12}{summary}\n")

    def invoke(self, context: click.Context) -> Any:
        from kernel_cache.errors import ArgumentError, KernelCacheError, explain_os_error

        from .output import complain

        try:
            return super().invoke(context)
        except KernelCacheError as error:
            complain(str(error))
            context.exit(2 if isinstance(error, ArgumentError) else 1)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            complain(explain_os_error(error, "kcache"))
            context.exit(1)
        except KeyboardInterrupt:
            context.exit(130)


def _print_cmake_dir(context: click.Context, _option: click.Parameter, is_given: bool) -> None:
    if is_given and not context.resilient_parsing:
        click.echo(os.path.join(os.path.dirname(kernel_cache.__file__), "integrations", "cmake"))
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 80})
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, readable=False),
    metavar="DIR",
    help="The cache directory. Default: $KCACHE_DIR, else kcache in $XDG_CACHE_HOME or ~/.cache.",
)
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

    Exit status: 0 for success; 1 for damage, a miss or a failed build; 2 for a wrong call.
    """
    context.obj = directory
    atexit.register(gc.freeze)  # spares the interpreter its last collection
