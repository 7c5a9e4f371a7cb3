"""The command group, and how errors become messages and exit codes."""

import os
from typing import Any

import click

import kernel_cache
from kernel_cache.errors import ArgumentError, KernelCacheError, explain_os_error

from . import build, configure, devices, edit, exec, explain, look, run, share, stats, upkeep, verify
from .output import complain


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, readable=False),
    metavar="DIR",
    help="The cache directory. Default: $KCACHE_DIR, else ~/.cache/kcache.",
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


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands and kernel names.

    \b
    Example, for ~/.bashrc:
      eval "$(kcache completion bash)"
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(main, {}, "kcache", "_KCACHE_COMPLETE").source())


for command in (
    *(look.ls, look.show, verify.verify, edit.add, edit.rm, run.run, build.build, explain.explain),
    *(stats.stats, upkeep.prune, upkeep.clear, configure.config, configure.doctor, devices.devices),
    *(share.export, share.import_, share.push, share.pull, share.keygen, exec.exec_),
):
    main.add_command(command)
