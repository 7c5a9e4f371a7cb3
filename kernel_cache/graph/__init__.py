"""KernelGraph: select each node's kernel, plan the memory, and launch in order."""
