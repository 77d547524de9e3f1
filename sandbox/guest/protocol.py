"""What the host and a worker say to each other over their socket.

For each job the host sends an ORDER with the descriptor of the job file, a new file in memory that holds the
job. The worker passes it to a fork without reading it, the fork appends its result and exits with one of the
codes below, and the worker replies with that code as one byte. Two more descriptors, if there are any, are
the job's standard input and output.
"""

from struct import Struct

ORDER = Struct("dI")  # CPU seconds, and the length of the job.
READY = b"ready"

# A program can exit with any code, so none of these may earn it anything that returning could not.
OK, SYNTAX, NO_FUNCTION, INPUT, FORBIDDEN, ERROR, NOT_DATA, TOO_LARGE, MEMORY, TIMEOUT = range(10)
NEEDS_MODULE = 10  # The job can open no file. Its result names a module to load before it is run again.
CRASH = 11
LOST = 255  # Only the worker says this: the job was starved of CPU or killed from outside.


def wall_clock_limit(cpu_seconds: float) -> float:
    """How long a job may take by the clock before it counts as starved."""
    return 30 + 30 * cpu_seconds
