"""The trio side: the schedule, child processes, and the wiring of a run."""
