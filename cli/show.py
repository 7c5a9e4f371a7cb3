"""`kcache show`."""

from typing import TYPE_CHECKING, Any

import click

from .output import json_option, print_json, print_table, say
from .targets import complete_name, find_pack

if TYPE_CHECKING:
    from kernel_cache import KernelPack
    from kernel_cache.pack.operator import Operator

_MOST_ENTRIES_SHOWN = 12


@click.command()
@click.argument("target", metavar="NAME|FILE", shell_complete=complete_name)
@json_option
@click.pass_obj
def show(directory: str | None, target: str, as_json: bool) -> None:
    """Verify one kernel and describe it.

    \b
    Examples:
      kcache show add
      kcache show kernels.zip/add
      kcache show kernel_meta/vector_add.json --json
    """
    report = _describe(find_pack(directory, target))
    if as_json:
        print_json(report)
    else:
        _print_description(report)


def _describe(pack: "KernelPack") -> dict[str, Any]:
    from dataclasses import asdict

    from kernel_cache.pack.elf import read_header
    from kernel_cache.pack.request import info_of, parse_info, tensors_of
    from kernel_cache.pack.symbols import functions_of
    from kernel_cache.store.portable import signers_of

    info, member = pack.json_info, pack._member()
    header = read_header(pack.binary)
    symbols = functions_of(pack.binary, pack.suffix)
    return {
        "name": pack.name,
        "path": pack.path,
        "dialect": info.dialect,
        "processor": info.processor,
        "kernel_type": info.kernel_type,
        "machine": header and header.machine_name,
        "suffix": pack.suffix,
        "size": len(pack.binary),
        "sha256": pack.sha256,
        "magic": info.magic,
        "block_dim": info.block_dim,
        "grid": info.grid,
        "block": info.block,
        "global_size": info.global_size,
        "local_size": info.local_size,
        "shared_memory": info.shared_memory,
        "needs": asdict(info.needs),
        "workspaces": info.workspaces,
        "op_para_size": info.op_para_size,
        "entries": [{"name": each.name, "tiling_key": each.tiling_key, "args": each.args} for each in info.entries],
        "symbols": None if symbols is None else sorted(symbols),
        "args": info.args,
        "tensors": [asdict(tensor) for tensor in tensors_of(parse_info(info_of(pack)), pack.metadata)],
        "operators": list(map(describe_operator, pack.operators)),
        "files": {label: len(data) for label, data in pack.files.items()},
        "origin": member.get("origin"),
        "signed_by": sorted(signers_of(pack)),
        "metadata": pack.metadata,
    }


def _print_description(report: dict[str, Any]) -> None:
    from kernel_cache.store.units import format_size

    def supplied(number: int) -> str:
        return "supplied by the caller" if number == -1 else f"{number:,}"

    machine = f" for {report['machine']}" if report["machine"] else ""
    facts = {
        "name": report["name"],
        "path": report["path"],
        "dialect": report["dialect"],
        "processor": report["processor"],
        "binary": f"{report['suffix']}{machine}, {format_size(report['size'])}",
        "sha256": report["sha256"],
        "origin": report["origin"],
        "signed by": " ".join(report["signed_by"]),
        **{
            label: report["operators"][0][key].replace("unknown", "").replace("common", "")
            for label, key in (("fusion type", "fusion_type"), ("pattern", "pattern"))
            if len(report["operators"]) == 1
        },
        "operator": len(report["operators"]) == 1 and report["operators"][0]["op"],
        "magic": report["magic"],
        "blocks": report["magic"] and supplied(report["block_dim"]),
        "grid": " x ".join(map(str, report["grid"] or ())),
        "block": " x ".join(map(str, report["block"] or ())),
        "global size": " x ".join(map(str, report["global_size"])),
        "local size": " x ".join(map(str, report["local_size"])),
        "shared memory": report["shared_memory"],
        "needs": report["needs"]["device"] or " ".join(report["needs"]["gpu_archs"] + report["needs"]["cpu_features"]),
        "workspaces": "; ".join(supplied(size) + " bytes" * (size != -1) for size in report["workspaces"]),
        "tiling": report["op_para_size"] and f"{report['op_para_size']:,} bytes",
    }
    print_table((label, str(value)) for label, value in facts.items() if value)
    entries = [(entry["name"], _entry_note(entry, report["symbols"])) for entry in report["entries"]]
    if (hidden := len(entries) - _MOST_ENTRIES_SHOWN) > 0:
        entries[-hidden:] = [(f"and {hidden} more; --json lists them all", "")]
    tensors = [
        (each["direction"], each["name"], each["dtype"], _shape(each["shape"]), each["format"] or "")
        for each in report["tensors"]
    ]
    sections: dict[str, list[Any]] = {
        "entries": entries,
        "args": [] if tensors else [(text,) for text in report["args"] or ()],
        "tensors": tensors,
        "files": [(label, format_size(size)) for label, size in report["files"].items()],
    }
    for title, rows in sections.items():
        if rows:
            say()
            say(title)
            print_table(rows, indent="  ")


def _entry_note(entry: dict[str, Any], symbols: list[str] | None) -> str:
    notes = [] if entry["tiling_key"] is None else [f"tiling key {entry['tiling_key']}"]
    notes += entry["args"] or ()
    if symbols is not None and not any(entry["name"] + ending in symbols for ending in ("", "_mix_aic", "_mix_aiv")):
        notes.append("not in the binary")
    return ", ".join(notes)


def _shape(shape: tuple[int, ...] | None) -> str:
    return "any shape" if shape in (None, (-2,)) else str(list(shape or ()))


def describe_operator(operator: "Operator") -> dict[str, Any]:
    from dataclasses import asdict

    from kernel_cache.store.selection import summarise

    return asdict(operator) | {"summary": summarise(operator)}
