"""Runs the `rlshm` executable that comes with this package."""

import os
import signal
import sys

from ._supervisor import EXECUTABLE


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execv(EXECUTABLE, ["rlshm", *sys.argv[1:]])


if __name__ == "__main__":
    main()
