"""Two writers and any number of branches, against plain lists."""

import copy
import uuid
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import arrayflow as af
from arrayflow import samples
from arrayflow.samples import index

WRITERS, CELLS = st.integers(0, 1), st.none() | st.lists(st.integers(0, 9), max_size=6)


def listed(table):
    rows = [{name: None if cell is None else cell.tolist() for name, cell in row.items()} for row in table]
    return {name: [row[name] for row in rows] for name in table.columns}


class Writer:
    def __init__(self, url, branch, state, log):
        self.table, self.branch = samples.open(url, "r+", branch=branch, strict=False, durable=False), branch
        self.state, self.base, self.seen = copy.deepcopy(state), len(state["a"]), len(log)
        self.edits, self.is_sparse = set(), False


class Tables(RuleBasedStateMachine):
    root = None

    def __init__(self):
        super().__init__()
        self.url = f"{self.root}/{uuid.uuid4().hex}"
        kinds = {name: {"dtype": "int64", "ndim": 1} for name in "ab"}
        first = samples.create(self.url, kinds, chunk_size=64, durable=False).version
        self.heads, self.logs = {"main": {"a": [], "b": []}}, {"main": []}
        self.versions, self.writers = {first: {"a": [], "b": []}}, [self.opened("main") for _ in range(2)]

    def opened(self, branch):
        return Writer(self.url, branch, self.heads[branch], self.logs[branch])

    @rule(who=WRITERS, rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5))
    def extend(self, who, rows):
        self.writers[who].table.extend({"a": a, "b": b} for a, b in rows)
        for name, cells in zip("ab", zip(*rows, strict=True), strict=True):
            self.writers[who].state[name] += cells

    @rule(who=WRITERS, name=st.sampled_from("ab"), row=st.integers(0, 5), cell=CELLS)
    def assign(self, who, name, row, cell):
        writer = self.writers[who]
        writer.table[name][row] = cell
        writer.is_sparse |= row >= len(writer.state["a"])
        for cells in writer.state.values():
            cells += [None] * (row + 1 - len(cells))
        writer.state[name][row] = cell
        writer.edits |= {(name, row)} if row < writer.base else set()

    @rule(who=WRITERS)
    def compact(self, who):
        self.writers[who].table.compact()

    @rule(who=WRITERS)
    def commit(self, who):
        writer = self.writers[who]
        head, log = self.heads[writer.branch], self.logs[writer.branch]
        if writer.edits & set().union(*log[writer.seen :]) or (writer.is_sparse and len(head["a"]) != writer.base):
            with pytest.raises(af.ConflictError):
                writer.table.commit()
            writer.table.reset()
        else:
            for name, row in writer.edits:
                head[name][row] = writer.state[name][row]
            for name, cells in head.items():
                cells += writer.state[name][writer.base :]
            log.append(writer.edits)
            self.versions[writer.table.commit()] = copy.deepcopy(head)
        assert listed(writer.table) == head
        self.writers[who] = self.opened(writer.branch)

    @precondition(lambda self: len(self.heads) < 3)
    @rule(who=WRITERS)
    def branch(self, who):
        writer, name = self.writers[who], f"b{len(self.heads)}"
        self.heads[name], self.logs[name] = copy.deepcopy(self.versions[writer.table.version]), []
        writer.table.branch(name)
        writer.branch, writer.seen = name, 0

    @invariant()
    def each_writer_sees_its_own_changes(self):
        for writer in self.writers:
            assert [None if cell is None else cell.tolist() for cell in writer.table["a"][:]] == writer.state["a"]
            assert writer.table["b"].shape() == [None if cell is None else np.shape(cell) for cell in writer.state["b"]]

    def teardown(self):
        table = self.writers[0].table
        for version, state in self.versions.items():
            assert listed(samples.open(self.url, version=version)) == state
            now, diff = self.versions[table.version], table.diff(version)
            for name in "ab":
                changed = {
                    row for row, pair in enumerate(zip(state[name], now[name], strict=False)) if pair[0] != pair[1]
                }
                assert changed <= {row for rows in diff.edited.get(name, ()) for row in rows}


@pytest.mark.on("local", pytest.param("gcs", marks=pytest.mark.long))
def test_appends_edits_commits_branches_and_compaction_follow_the_model(root):
    with mock.patch.object(Tables, "root", root), mock.patch.object(index, "PAGE_RUNS", 3):
        run_state_machine_as_test(
            Tables, settings=settings(max_examples=settings().max_examples // 3, stateful_step_count=30)
        )
