"""Bundles: a kernel_meta directory as one ZIP file."""
