"""From source to pack: manifests, keys and toolchains."""
