"""Writes and updates of one shard, with rivals, twins, crashes and lost replies, against a NumPy model."""

import uuid
from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import arrayflow as af
from arrayflow.array import commit
from arrayflow.stores import open_store, retry
from tests.support import assert_same, boxes

WRITES = st.tuples(st.just("write"), boxes((4,)), st.integers(0, 2))
# A token stands for one update, so its place and amount follow from it.
UPDATES = st.integers(1, 6).map(lambda n: ("update", np.s_[n % 3 :], n))
ACTIONS = WRITES | UPDATES


class Crash(BaseException):
    pass


class Shard(RuleBasedStateMachine):
    def __init__(self, place, faults):
        super().__init__()
        self.array = af.create(f"{place.url}/{uuid.uuid4().hex}", 4, dtype="int64", chunks=2, shards=4, durable=False)
        self.server = place.server
        self.model, self.applied, self.faults = np.zeros(4, "int64"), set(), faults

    def do(self, action):
        kind, part, n = action
        if kind == "write":
            self.array[part] = n
        else:
            self.array[part].update(lambda values: values + 10**n, token=str(n))

    def expect(self, action):
        kind, part, n = action
        if kind == "write":
            self.model[part] = n
        elif n not in self.applied:
            self.model[part] += 10**n
            self.applied.add(n)

    def meanwhile(self, rivals):
        for rival in rivals:
            self.do(rival)
            self.expect(rival)

    def under(self, fault, action):
        """Do `action`, with `fault` in place of its first change to the shard."""
        self.faults.append(fault)
        try:
            self.do(action)
        finally:
            self.faults.clear()

    @rule(action=ACTIONS)
    def plain(self, action):
        self.meanwhile([action])

    @rule(action=ACTIONS, rivals=st.lists(ACTIONS, min_size=1, max_size=3), twin=st.booleans())
    def overtaken(self, action, rivals, twin):
        self.under(lambda change: (self.meanwhile([action] * twin + rivals), change())[1], action)
        self.expect(action)

    @rule(action=UPDATES, rivals=st.lists(ACTIONS, max_size=2))
    def reply_lost(self, action, rivals):
        def fault(change):
            change()
            self.expect(action)
            self.meanwhile(rivals)
            raise af.ConflictError("the client sent it again, and was refused")

        self.under(fault, action)
        self.expect(action)

    @precondition(lambda self: self.server)
    @rule(action=UPDATES, rivals=st.lists(ACTIONS, max_size=2))
    def reply_dropped_by_the_server(self, action, rivals):
        def fault(do):
            if do()[0] == 200:
                self.expect(action)
            self.meanwhile(rivals)

        self.server.inject(fault, "write", r"^\w+/\w+/c/0$")
        self.do(action)
        self.server.reset()
        self.expect(action)

    @rule(action=ACTIONS, landed=st.booleans())
    def crashed(self, action, landed):
        def fault(change):
            if landed:
                change()
                self.expect(action)
            raise Crash

        try:
            self.under(fault, action)
        except Crash:
            return
        self.expect(action)

    @invariant()
    def equals_the_model(self):
        assert_same(self.array.read(), self.model)


@pytest.mark.on("local", "sidecars", "compiled", "memory", "gcs")
@pytest.mark.parametrize("removed", [None, "the write condition", "the markers"])
def test_commits_follow_the_model_and_need_both_safeguards(place, monkeypatch, removed):
    kind, faults = type(open_store(place.url)), []

    def faulty(original):
        def change(store, key, *data, expect, **options):
            def go():
                unconditional = removed == "the write condition" and key == "c/0"
                return original(
                    store, key, *data, expect=store.head(key).version if unconditional else expect, **options
                )

            return faults.pop()(go) if faults and key == "c/0" else go()

        return change

    for name in ("put", "delete"):
        monkeypatch.setattr(kind, name, faulty(getattr(kind, name)))
    if removed == "the markers":
        monkeypatch.setattr(commit, "_mark", lambda *_: None)
    monkeypatch.setattr(retry, "POLICY", retry.Backoff(first=0))
    quick = settings(stateful_step_count=15, phases=[Phase.generate], report_multiple_bugs=False)
    run = partial(run_state_machine_as_test, lambda: Shard(place, faults), settings=quick)
    if removed is None:
        run()
    else:
        with pytest.raises(AssertionError, match="not equal"):
            run()
