"""`kcache completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and kernel names.

    \b
    Example, for ~/.bashrc:
      eval "$(kcache completion bash)"
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(context.find_root().command, {}, "kcache", "_KCACHE_COMPLETE").source())
