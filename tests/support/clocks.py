"""Clocks for `KernelCache(clock=...)`, so that no test waits for a timeout or patches one."""

import time


class JumpingClock:
    """Runs `ahead` seconds in front of the real one, and jumps over a sleep."""

    def __init__(self, ahead=0.0):
        self.ahead = ahead

    def time(self):
        return time.time() + self.ahead

    def monotonic(self):
        return time.monotonic() + self.ahead

    def sleep(self, seconds):
        self.ahead += seconds


class SleepOnlyClock(JumpingClock):
    """Only a sleep takes time on it, so timeouts run out, and a slow machine makes the same calls as a quick one."""

    def monotonic(self):
        return self.ahead


class StoppedClock:
    """No time passes on it, however slow the machine is."""

    time, sleep = time.time, time.sleep

    def monotonic(self):
        return 0.0
