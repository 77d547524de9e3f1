"""The code that runs inside a worker, where this folder is imported as the top-level package `guest`.

Every page that a worker holds makes each fork slower, so these modules import only small parts of the
standard library: no typing, enum, re or pathlib.
"""
