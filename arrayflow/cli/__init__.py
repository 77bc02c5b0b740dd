"""The `arrayflow` command. It exits with 0 when done, 1 if the job failed, and 2 if the call or config is wrong."""

from arrayflow.cli.commands import main

__all__ = ["main"]
