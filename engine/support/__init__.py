"""What every part leans on: waiting, text files, downloads, the log and the activity counters."""
