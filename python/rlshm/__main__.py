"""Runs the `rlshm` executable that comes with this package."""

import os
import signal
import sys

from ._supervisor import EXECUTABLE


def main() -> None:
    """Replaces this process with the `rlshm` executable, which gets the same arguments."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The executable would inherit Python's SIG_IGN.
    os.environ.setdefault("RLSHM_PYTHON", sys.executable)  # `rlshm import` reads data sets through it.
    os.execv(EXECUTABLE, ["rlshm", *sys.argv[1:]])


if __name__ == "__main__":
    main()
