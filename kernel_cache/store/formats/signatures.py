"""The signatures on an entry. Copying them needs no cryptography, which only `signing.py` imports.

What is signed is `kcache signature 1`, a zero byte, and the canonical bytes of the list

    [name, key, sha256 of the metadata, sha256 of the binary, {label: sha256 of each extra file}]

The metadata is the canonical bytes of the whole JSON, less the fields of our member that change when an entry
is copied. It holds the sha256 of the `.info`.

A bundle leaves out `built`, which says when and where, so that the same kernels give the same bytes. So that field
is not signed, and the signer's name says so. A signature under the plain key covers `built`, if the entry has it.

`signed_by` maps a signer to an Ed25519 signature in hex. The signer is `ed25519-` and 64 hex digits, followed by
`/bundle` if the entry has `built`; in a bundle that signature stands under the plain key. The fields that change are
`origin`, `build_ms`, `signed_by` and the checksums. `key` is the member's or null, and each sha256 is in hex.
"""

from hashlib import sha256

from kernel_cache.pack.canonical import encode
from kernel_cache.pack.member import MEMBER
from kernel_cache.pack.pack import KernelPack

_DOMAIN = b"kcache signature 1\0"
WITHOUT_HISTORY = "/bundle"  # follows the public key of a signature that leaves out `built`
_UNSIGNED_FIELDS = ("origin", "build_ms", "signed_by", "checksum", "file_checksum")


def signed_message(name: str, pack: KernelPack, signer: str) -> bytes:
    if signer.endswith(WITHOUT_HISTORY):
        pack = pack.sealed(built=None)
    member, metadata = pack.member, signed_metadata(pack)
    files = {label: record["sha256"] for label, record in (member.get("files") or {}).items()}
    return _DOMAIN + encode([name, member.get("key"), sha256(metadata).hexdigest(), pack.sha256, files])


def all_signatures(pack: KernelPack) -> dict[str, str]:
    signatures = pack.member.get("signed_by")
    return signatures if isinstance(signatures, dict) else {}


def signers_of(pack: KernelPack) -> dict[str, str]:
    """Return one signature for each public key. Of two, it is the one that leaves out `built`."""
    signatures = sorted(all_signatures(pack).items())
    return {signer.removesuffix(WITHOUT_HISTORY): signature for signer, signature in signatures}


def without_history(pack: KernelPack) -> KernelPack:
    """Return the pack without `built`, unless that would cost it a signature."""
    signatures, signers = all_signatures(pack), signers_of(pack)
    if "built" not in pack.member or any(key + WITHOUT_HISTORY not in signatures for key in signers):
        return pack
    return pack.sealed(built=None, signed_by=signers or None)


def signed_metadata(pack: KernelPack) -> bytes:
    """The whole JSON, less the fields that change when an entry is copied."""
    member = {field: value for field, value in pack.member.items() if field not in _UNSIGNED_FIELDS}
    return encode({**pack.metadata, MEMBER: member}, whole_floats_as_integers=True)


def adds_signature(pack: KernelPack, other: KernelPack) -> bool:
    """Whether `pack` has a signature that `other` lacks, or has over different contents."""
    pack, other = _comparable(pack, other)
    ours = signers_of(pack)
    return bool(ours) and not (
        ours.items() <= signers_of(other).items() and signed_metadata(pack) == signed_metadata(other)
    )


def with_signatures_of(pack: KernelPack, other: KernelPack) -> KernelPack:
    """Return the pack with those of `other`'s signatures that hold for it too."""
    ours, theirs = _comparable(pack, other)
    if not signers_of(theirs) or signed_metadata(ours) != signed_metadata(theirs):
        return pack
    return ours.sealed(signed_by=dict(sorted((all_signatures(theirs) | all_signatures(ours)).items())))


def _comparable(pack: KernelPack, other: KernelPack) -> tuple[KernelPack, KernelPack]:
    """Two builds of one kernel differ in when and where they were made."""
    is_one_build = pack.member.get("built") == other.member.get("built")
    return (pack, other) if is_one_build else (without_history(pack), without_history(other))
