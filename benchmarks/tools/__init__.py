"""Each tool's way to do each job, with the best settings that we found for it."""
