"""The parts of builders that plan one array. `plan.datasets` uses them for each variable."""
