"""Moving many entries at once: import, export, push and pull."""
