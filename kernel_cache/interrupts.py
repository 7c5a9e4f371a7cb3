"""Stopping cleanly on Ctrl-C or SIGTERM. Python tells only the main thread, so this passes the word to the others."""

import threading

_thread = threading.local()


def cancel_with(event: threading.Event) -> None:
    """Have `stop_if_cancelled` raise in this thread once the event is set."""
    _thread.cancelled = event


def stop_if_cancelled() -> None:
    """Every long wait calls this now and then."""
    if hasattr(_thread, "cancelled") and _thread.cancelled.is_set():
        raise KeyboardInterrupt
