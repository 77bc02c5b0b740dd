"""What depends on the operating system is in arrayflow/system.py, and in the compiled loops for Linux."""

import re

from tests.support import CHECKOUT

ALLOWED = {"system.py", "compiled/files.py"}
MODULES = "fcntl|msvcrt|resource|pwd|grp|termios|posix|nt|winreg|_winapi"
CALLS = (
    r"fork|register_at_fork|sched_\w+|cpu_count|p(read|write)v?|f(data)?sync|posix_\w+|lockf|\w+xattr|f?statvfs|name"
    r"|O_(DIRECT|DIRECTORY|BINARY|NONBLOCK|CLOEXEC|NOFOLLOW|PATH|TMPFILE|D?SYNC)"
)
DEPENDENT = re.compile(
    rf"^\s*(import|from) ({MODULES})\b|\bos\.({CALLS})\b|from os import|sys\.platform|CDLL\(None|XDG_|\"/(proc|tmp)\b"
)


def test_other_modules_use_nothing_that_only_some_systems_have():
    package = CHECKOUT / "arrayflow"
    found = {
        (path.relative_to(package).as_posix(), line.strip())
        for path in package.rglob("*.py")
        for line in path.read_text().splitlines()
        if DEPENDENT.search(line)
    }
    assert sorted(each for each in found if each[0] not in ALLOWED) == []
    assert {name for name, _ in found} == ALLOWED
