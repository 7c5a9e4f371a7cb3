"""Reading a folder or a ZIP file of kernels. Nothing here changes one."""
