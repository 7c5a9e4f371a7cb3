"""Pickled packs name `kernel_cache.pack.wire.restore`, in every release, so this module must stay."""

from kernel_cache.pack.pack import restore

__all__ = ["restore"]
