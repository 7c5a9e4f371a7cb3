"""The Ed25519 keys that make and check signatures. `signatures.py` says what is signed."""

import os
import re
from collections.abc import Iterable

from kernel_cache.errors import ArgumentError, DamagedError, UntrustedError, explain_os_error, install_advice
from kernel_cache.pack.files import MAX_JSON_BYTES, read_file
from kernel_cache.pack.jsonio import decode_text
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.formats.signatures import WITHOUT_HISTORY, all_signatures, signed_message

try:
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
except ImportError as error:
    raise ArgumentError("signatures need cryptography, and " + install_advice("it", "sign")) from error

_PREFIX = "ed25519-"
_PUBLIC_KEY = re.compile(rf"{_PREFIX}[0-9a-f]{{64}}", re.IGNORECASE)
_PEM = re.compile(r"-----BEGIN ([A-Z ]+)-----(.*?)-----END \1-----", re.DOTALL)


class Signer:
    """A private key, which signs entries."""

    def __init__(self, key: str) -> None:
        """`key` is the path of a PEM file, or its text. No message quotes the text."""
        shown = "the signing key" if "-----" in key or not os.path.exists(key) else key
        blocks = _pem_blocks(key if "-----" in key else _read_text(key, shown))
        try:
            loaded = serialization.load_pem_private_key(blocks[0], None) if blocks else None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            loaded = None
        if not isinstance(loaded, Ed25519PrivateKey):
            raise ArgumentError(f"{shown}: is not an unencrypted Ed25519 private key; make one with 'kcache keygen'")
        self._key = loaded
        self.public_key = _spelt(loaded.public_key())

    def signed(self, name: str, pack: KernelPack) -> KernelPack:
        """A sealed pack with this key's signature beside any that it has."""
        signer = self.public_key
        if "built" in pack.member:
            signer += WITHOUT_HISTORY
        signatures = all_signatures(pack) | {signer: self._key.sign(signed_message(name, pack, signer)).hex()}
        return pack.sealed(signed_by=dict(sorted(signatures.items())))


class Trust:
    """The public keys whose signatures are accepted."""

    def __init__(self, keys: Iterable[str]) -> None:
        """Each of `keys` is a public key, or the path of a file of them."""
        self._keys = {
            key: Ed25519PublicKey.from_public_bytes(bytes.fromhex(key.removeprefix(_PREFIX)))
            for given in keys
            for key in _public_keys(given)
        }

    @property
    def keys(self) -> list[str]:
        return list(self._keys)

    def check(self, name: str, pack: KernelPack) -> None:
        """Raise UntrustedError if the pack came from elsewhere, and no trusted key signed it under this name."""
        if not pack.is_imported:
            return None
        signatures = all_signatures(pack)
        trusted = [signer for signer in signatures if signer.removesuffix(WITHOUT_HISTORY) in self._keys]
        for signer in trusted:
            key = self._keys[signer.removesuffix(WITHOUT_HISTORY)]
            try:
                return key.verify(bytes.fromhex(signatures[signer]), signed_message(name, pack, signer))
            except (InvalidSignature, ValueError, TypeError):
                continue
        if trusted:
            cause = "was changed or renamed after it was signed"
        else:
            cause = f"is signed only by {next(iter(signatures))[:24]}…" if signatures else "is not signed"
        raise UntrustedError(f"{pack.path or name}: came from elsewhere and {cause}, so trusted_keys rules it out")


def generate_key() -> tuple[bytes, str]:
    """A new private key as PEM, and its public key."""
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return pem, _spelt(key.public_key())


def _spelt(key: Ed25519PublicKey) -> str:
    return _PREFIX + key.public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw).hex()


def _public_keys(given: str) -> list[str]:
    if _PUBLIC_KEY.fullmatch(given):
        return [given.lower()]
    is_text = "-----" in given
    shown = "a trusted key" if is_text else given
    if given.startswith(_PREFIX) and not os.path.exists(given):
        raise ArgumentError(f"{given}: a public key is {_PREFIX} and 64 hex digits")
    text = given if is_text else _read_text(given, shown)
    keys = []
    for block in _pem_blocks(text):
        try:
            loaded = serialization.load_pem_public_key(block)
        except (ValueError, UnsupportedAlgorithm):
            loaded = None
        if not isinstance(loaded, Ed25519PublicKey):
            raise ArgumentError(f"{shown}: is not an Ed25519 public key; 'kcache keygen' writes that as FILE.pub")
        keys.append(_spelt(loaded))
    for number, line in enumerate(_PEM.sub(lambda found: "\n" * found[0].count("\n"), text).splitlines(), 1):
        for word in line.partition("#")[0].split()[:1]:  # the rest of the line says whose key it is
            if not _PUBLIC_KEY.fullmatch(word):
                raise ArgumentError(f"{shown}: line {number} is not a public key, which is {_PREFIX} and 64 hex digits")
            keys.append(word.lower())
    if not keys:
        raise ArgumentError(f"{shown}: holds no public key")
    return keys


def _pem_blocks(text: str) -> list[bytes]:
    """Each as it should be. A variable or a secret store may have lost the line ends, or spelt them `\\n`."""
    bodies = ((kind, "".join(body.replace("\\n", "").split())) for kind, body in _PEM.findall(text))
    return [f"-----BEGIN {kind}-----\n{body}\n-----END {kind}-----\n".encode(errors="replace") for kind, body in bodies]


def _read_text(path: str, shown: str) -> str:
    try:
        return decode_text(read_file(os.path.expanduser(path), MAX_JSON_BYTES))
    except OSError as error:
        error.filename = shown
        raise ArgumentError(explain_os_error(error, shown)) from None
    except (DamagedError, UnicodeDecodeError):
        raise ArgumentError(f"{shown}: is not a text file") from None
