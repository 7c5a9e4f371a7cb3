"""Remotes: one file per engine, behind one interface."""
