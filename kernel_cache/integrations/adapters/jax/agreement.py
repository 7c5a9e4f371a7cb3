"""Agreeing, among the processes of one JAX program, whether all load it or all compile it.

A compile can need every process: on a GPU they share out its autotuning. One that hit would leave the rest waiting.
So they vote, in the store of keys and values that JAX's distributed client gives them:

  1. each process posts its vote, and reads the votes so far;
  2. one that finds them all proposes the verdict, and the others wait for that;
  3. one that runs out of patience proposes a verdict from the votes that there are;
  4. the store keeps the first proposal, and every process obeys it, however late it comes.

Nobody waits for long, then, for a process that never compiles this program or does not run under kcache.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

# A program may be compiled more than once, and each time needs a vote of its own.
_rounds: dict[str, Iterator[int]] = {}
_READ_MILLISECONDS = 60_000  # for a verdict that is known to be there


class Verdict(StrEnum):
    """What the processes do."""

    LOAD = "load"  # each uses its entry
    COMPILE = "compile"  # each compiles, even if it has an entry
    REFUSE = "refuse"  # they would have to compile, and one of them may not


class Vote(NamedTuple):
    """Whether a process has loaded the program's entry, and whether it may compile."""

    has_loaded: bool
    may_compile: bool


class Agreement:
    """The votes on one program. Its `identity` is the same in all of its `processes`, though their keys may differ.

    A compile that `is_collective` may need the other processes. Where none does, a missing vote costs no hit.
    """

    def __init__(self, client: Any, identity: str, process: int, processes: int, *, is_collective: bool) -> None:
        self.is_collective = is_collective
        self._client = client
        self._identity = identity
        self._process = process
        self._processes = processes

    def reach(self, question: str, vote: Vote, patience: float) -> Verdict:
        """Vote, and return the verdict. This waits up to `patience` seconds for the other votes."""
        folder = self._next_round(question)
        self._client.key_value_set(f"{folder}/votes/{self._process}", _encode(vote), allow_overwrite=True)
        votes = self._read_votes(folder)
        if len(votes) < self._processes and patience > 0:
            with suppress(RuntimeError):  # which is how the client says that the time is up
                return self._read_verdict(folder, round(patience * 1000))
            votes = self._read_votes(folder)
        with suppress(RuntimeError):  # another process has proposed first
            self._client.key_value_set(f"{folder}/verdict", self._judge(votes).value)
        return self._read_verdict(folder, _READ_MILLISECONDS)

    def _next_round(self, question: str) -> str:
        subject = f"kcache/{self._identity}/{question}"
        return f"{subject}/{next(_rounds.setdefault(subject, itertools.count(1)))}"

    def _judge(self, votes: list[Vote]) -> Verdict:
        is_anybody_left_waiting = self.is_collective and len(votes) < self._processes
        if all(vote.has_loaded for vote in votes) and not is_anybody_left_waiting:
            return Verdict.LOAD
        if all(vote.may_compile for vote in votes):
            return Verdict.COMPILE
        return Verdict.REFUSE

    def _read_votes(self, folder: str) -> list[Vote]:
        return [_decode(text) for _, text in self._client.key_value_dir_get(f"{folder}/votes")]

    def _read_verdict(self, folder: str, milliseconds: int) -> Verdict:
        return Verdict(self._client.blocking_key_value_get(f"{folder}/verdict", milliseconds))


def _encode(vote: Vote) -> str:
    return f"{vote.has_loaded:d}{vote.may_compile:d}"


def _decode(text: str) -> Vote:
    return Vote(has_loaded=text[0] == "1", may_compile=text[1] == "1")
