"""One kernel: its JSON, its binary, and the checks that tie them together."""
