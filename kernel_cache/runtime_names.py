"""The names by which a job's processes find kcache. Every Python of a job imports this at its start."""

# The runtimes to go under. `kcache exec` and `activate` set it too.
RUNTIMES_VARIABLE = "KCACHE_RUNTIMES"
# Set by `kcache exec`: the folder in which the job's processes note what they do.
RUN_VARIABLE = "KCACHE_RUN_COUNTS"
# Each Python with kcache creates this file there, so that a job without one does not go unnoticed.
PRESENCE_FILE = "present"
# Set under the gate: the folder that holds the runtimes' own caches, which start empty.
GATE_VARIABLE = "KCACHE_RUN_GATE"
# This folder there has a copy of each binary that kcache has given to a driver which unpacks it into its own cache.
SERVED_FOLDER = "served"
