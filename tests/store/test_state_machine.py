"""A seeded state machine checks two cache objects on one directory against a dictionary."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from kernel_cache import ArgumentError, KernelCache, KernelKey, KernelMeta

from support.clocks import JumpingClock
from support.processes import tag_of, tagged_pack
from support.samples import edit_json, files_in

LIMIT = 4
NAMES = {key.name: key for key in (KernelKey("k", {"n": number}) for number in range(4))} | {"a": "a", "b/c": "b/c"}
DAMAGED = "damaged"

names = st.sampled_from(sorted(NAMES))
tags = st.sampled_from(["x", "y", "z"])
users = st.sampled_from([0, 1])


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.root = Path(self.scratch.name, "cache")
        self.model = {}
        self.reopen()

    def teardown(self):
        self.scratch.cleanup()

    def good(self, name):
        return None if self.model.get(name) == DAMAGED else self.model.get(name)

    def stored(self, name, tag):
        """Eviction may take any others, but only in a cache that has been nearly full."""
        self.model[name] = tag
        evicted = [each for each in self.model if not (self.root / f"{each}.json").exists()]
        assert name not in evicted
        assert not evicted or len(self.model) - len(evicted) >= int(0.8 * LIMIT)
        for each in evicted:
            del self.model[each]

    @rule()
    def reopen(self):
        self.caches = [
            KernelCache(self.root, clock=JumpingClock(), max_entries=LIMIT, lock_timeout=0) for _ in range(2)
        ]

    @rule(user=users, name=names)
    def search(self, user, name):
        pack = self.caches[user].search(NAMES[name])
        assert (pack and tag_of(pack)) == self.good(name)

    @rule(user=users, name=names, tag=tags)
    def get_or_build(self, user, name, tag):
        builds = []
        pack = self.caches[user].get_or_build(NAMES[name], lambda: builds.append(tag) or tagged_pack(tag))
        assert (tag_of(pack), builds) == ((self.good(name), []) if self.good(name) else (tag, [tag]))
        self.stored(name, tag_of(pack))

    @rule(user=users, name=names, tag=tags, replace=st.booleans())
    def insert(self, user, name, tag, replace):
        winner = tag if replace else self.good(name) or tag
        if winner != tag and isinstance(NAMES[name], str):
            with pytest.raises(ArgumentError):
                self.caches[user].insert(name, tagged_pack(tag))
        else:
            assert tag_of(self.caches[user].insert(NAMES[name], tagged_pack(tag), replace=replace)) == winner
            self.stored(name, winner)

    @rule(user=users, name=names, tag=tags)
    def invalidate(self, user, name, tag):
        assert self.caches[user].invalidate(NAMES[name], tagged_pack(tag)) == (self.good(name) == tag)
        if self.good(name) == tag:
            del self.model[name]

    @rule(user=users, name=names)
    def remove(self, user, name):
        assert self.caches[user].remove(NAMES[name]) == (self.model.pop(name, None) is not None)

    @rule(name=names, part=st.sampled_from([".o", ".json", ".files/a"]), keep=st.sampled_from([0, 0.5, 0.95]))
    def cut(self, name, part, keep):
        if self.good(name):
            path = self.root / (name + part)
            os.truncate(path, int(path.stat().st_size * keep))
            self.model[name] = DAMAGED

    @rule(name=names)
    def let_another_tool_rewrite_the_json(self, name):
        if self.good(name):
            edit_json(self.root / f"{name}.json", lambda document: document.update(batchBindOnly=1))

    @rule(user=users)
    def prune_damaged(self, user):
        removed = self.caches[user].prune(damaged=True).removed
        assert sorted(removed) == sorted(name for name in self.model if not self.good(name))
        self.model = {name: tag for name, tag in self.model.items() if tag != DAMAGED}

    @rule()
    def delete_the_state_folder(self):
        shutil.rmtree(self.root / ".kcache", ignore_errors=True)

    @rule()
    def move(self):
        if self.root.exists():
            self.root = self.root.rename(self.root.with_name(self.root.name + "+"))
            self.reopen()

    @invariant()
    def directory_is_the_model_and_nothing_else(self):
        if self.root.exists():
            found = {verdict.name: verdict.status for verdict in KernelMeta(self.root).scan()}
            assert found == {name: "ok" if self.good(name) else DAMAGED for name in self.model}
            assert sum(tag != DAMAGED for tag in self.model.values()) <= LIMIT
            assert not [name for name in files_in(self.root) if name.startswith(".kcache")]


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=60, phases=[Phase.generate], stateful_step_count=50)
