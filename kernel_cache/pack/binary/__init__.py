"""Looking inside a binary: its machine, its functions, and whether it is whole."""
