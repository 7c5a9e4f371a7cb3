"""Watching a process tree: which files it reads, runs, looks for and writes."""
