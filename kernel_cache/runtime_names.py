"""The variables that put kcache under a job's runtimes. Every Python of a job imports this at its start."""

# The runtimes to go under. `kcache exec` and `activate` set it too.
RUNTIMES_VARIABLE = "KCACHE_RUNTIMES"
# Set by `kcache exec`: a file that each Python with kcache creates, so that one without it does not go unnoticed.
PRESENCE_VARIABLE = "KCACHE_RUN_PRESENCE"
