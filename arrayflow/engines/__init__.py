"""Engines decide where task `i` runs, and nothing else. Each has `execute(schedule, placement) -> Tally`."""
