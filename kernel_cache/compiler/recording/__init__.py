"""Learning what a build depended on, from the watcher or else from the compiler, and making its record."""
