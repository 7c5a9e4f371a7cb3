"""Switching the adapters on, in a job and for `kcache doctor`."""
