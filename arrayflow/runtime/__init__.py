"""Plans, stages, tasks and receipts, and the one function that runs a task."""
