"""Real pipelines under injected faults. `python -m tests.chaos --help` says how to run them."""
