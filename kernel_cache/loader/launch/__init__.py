"""Checking a kernel's arguments and launching it, in the same way on every device."""
