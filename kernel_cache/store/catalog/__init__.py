"""Knowing what a directory, a bundle or a remote holds, and choosing among it, with no binary read."""
