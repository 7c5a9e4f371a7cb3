"""Kernels as their authors wrote them."""
