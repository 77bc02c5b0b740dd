import os
import pty
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import arrayflow as af
from arrayflow.engines import beam, progress
from arrayflow.runtime.schedule import Phase
from tests.support import counting, stored


def test_a_log_gets_plain_lines_while_the_run_lasts(engine, monkeypatch):
    def wait_to_be_seen(block, seen=Path("seen").resolve()):  # noqa: B008
        seen.with_name(f"call-{block[0]}").touch()
        while len(list(seen.parent.glob("call-*"))) > 6 and not seen.exists():
            time.sleep(0.05)
        return block

    lines = []

    def write(text):
        lines.append(text)
        if re.search(r"map_blocks [1-7]/8, .* tasks/s, 0:\d\d:\d\d left", text):
            Path("seen").touch()

    monkeypatch.setattr(progress, "LOG_SECONDS", 0.1)
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=write, flush=lambda: None, isatty=lambda: False))
    af.plan.map_blocks(wait_to_be_seen, stored(counting(8), 1), "b.zarr", version=1).run(**engine)
    assert any(line.startswith("arrayflow: map_blocks 8/8") for line in lines)
    assert "\x1b" not in "".join(lines)


def test_a_short_run_logs_only_if_asked(capsys):
    plan = af.plan.copy(stored(counting(8), 2), "b.zarr")
    plan.run()
    assert capsys.readouterr() == ("", "")
    plan.run(progress=True)
    assert "arrayflow: copy 4/4" in capsys.readouterr().err


def test_a_terminal_gets_bars():
    stored(counting(8), 2, "a.zarr")
    Path("job.yaml").write_text('steps: {"[bold]b\\e[2J": {op: copy, source: a.zarr, target: b.zarr}}')
    ours, theirs = pty.openpty()
    shown, command = b"", [sys.executable, "-m", "arrayflow", "run", "job.yaml"]
    with (
        subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm", "PYTHONUTF8": "1"}),
        suppress(OSError),
    ):
        os.close(theirs)
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    assert re.search(r"\[bold\]b\?\[2J .*━.* 4/4 .* tasks/s", shown.decode())


def test_a_remote_beam_job_is_followed_by_its_counters():
    counters = [SimpleNamespace(key=SimpleNamespace(metric=SimpleNamespace(name="0")), attempted=3, committed=0)]
    result = SimpleNamespace(metrics=lambda: SimpleNamespace(query=lambda _: {"counters": counters}))
    seen = progress.Progress([Phase("copy", 8, None)])
    beam._following_metrics(result, seen)()
    assert [(row.name, row.done) for row in seen.rows(False)] == [("copy", 3)]
