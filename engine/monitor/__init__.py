"""Shows a run: the terminal, the log file, metrics, trackers and the report. It only observes."""
