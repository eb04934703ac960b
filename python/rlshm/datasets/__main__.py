"""The part of `rlshm import` that reads data sets. tools/convert/datasets.c is its only caller."""

import functools
import json
import signal
import sys
from pathlib import Path

from .._errors import Error
from .._job import open as open_handle
from ._formats import open_source
from ._load import load_from


def main(job_handle: str, name: str, path: str, capacity: str, memory: str, fields: str, form: str) -> int:
    """Takes the command's arguments in this order, with an empty one for each that was not given."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A new table is then removed, as after Ctrl-C.
    opener = functools.partial(open_source, Path(path), fields.split(",") if fields else None)
    try:
        job, options = open_handle(job_handle), {"memory": memory or None}
        _, rows = load_from(opener, job, name, int(capacity) if capacity else None, options, "append")
    except (Error, OSError) as error:
        text = str(Error(error))  # This escapes the control characters that a file's names may have.
        print(f"rlshm: {text.replace('fields=', '--fields')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    print(json.dumps({"rows": rows}) if form == "json" else f"imported {rows} rows")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
