"""The devices. Each is one file, with its helpers named after it."""
