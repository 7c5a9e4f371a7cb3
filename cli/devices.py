"""`kcache devices`."""

import click

from kernel_cache.loader.devices.registry import find_devices

from .output import json_option, print_json, print_table


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the devices here, and why other kinds are not.

    \b
    Example:
      kcache devices --json
    """
    found = find_devices()
    if as_json:
        print_json([each._asdict() for each in found])
    else:
        print_table((each.name, "yes" if each.available else "no", each.description) for each in found)
