"""Devices, and launching kernels on them."""
