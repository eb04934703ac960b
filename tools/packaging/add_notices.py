"""Adds to a repaired wheel the copyright notice of each library that auditwheel has put into it.

The notices are those of the Debian packages that the libraries came from.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMON_LICENSES = Path("/usr/share/common-licenses")


def query(*arguments: str) -> str:
    return subprocess.check_output(["dpkg-query", *arguments], text=True)


def add_notice(library: Path, licenses: Path) -> str:
    """Copies a library's notice and the licence texts that it refers to. Returns a line for the index."""
    original = re.sub(r"-[0-9a-f]{8}(?=\.so)", "", library.name)  # auditwheel adds a hash to the name
    package = query("--search", f"*/{original}").split(":")[0]
    source = query("--show", "--showformat=${source:Package} ${source:Version}", package)
    notice = Path("/usr/share/doc", package, "copyright")
    shutil.copyfile(notice, licenses / f"{package}.copyright")
    for name in re.findall(rf"{COMMON_LICENSES}/([\w.-]*\w)", notice.read_text()):
        shutil.copyfile(COMMON_LICENSES / name, licenses / name)
    return f"{library.name}: from Debian's source package {source}. See {package}.copyright.\n"


def main(wheel: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "wheel", "unpack", "--dest", scratch, wheel], check=True)
        (unpacked,) = Path(scratch).iterdir()
        licenses = next(unpacked.glob("*.dist-info")) / "licenses"
        licenses.mkdir(exist_ok=True)
        lines = [add_notice(library, licenses) for library in sorted((unpacked / "rlshm.libs").iterdir())]
        heading = (
            "rlshm.libs/ has these shared libraries. Their source is at https://snapshot.debian.org/.\n\n"
        )
        (licenses / "NOTICE").write_text(heading + "".join(lines))
        subprocess.run(
            [sys.executable, "-m", "wheel", "pack", "--dest-dir", wheel.parent, unpacked], check=True
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
