"""`kcache-cc`: caching a compiler command that some other build system has made up."""
