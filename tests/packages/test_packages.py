"""Each way to install, in a new minimal Debian that has no compiler and no -dev package. It needs root."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# How this machine reaches its mirrors.
SETTINGS = ["/etc/resolv.conf", "/etc/hosts", "/etc/pip.conf", "/etc/ssl/certs/ca-certificates.crt"]

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("base") / "root"
    packages = "--include=python3-venv,ca-certificates"
    subprocess.run(["mmdebstrap", "--variant=minbase", packages, "bookworm", root], check=True)
    for setting in filter(os.path.exists, SETTINGS):
        shutil.copyfile(setting, root / setting[1:])
    (root / "given").mkdir()
    for given in [
        *ROOT.glob("dist/*.whl"),
        *ROOT.glob("build/deb/*.deb"),
        ROOT / "examples/linear.py",
        ROOT / "build/client",
    ]:
        shutil.copy(given, root / "given")
    subprocess.run(["git", "clone", "--quiet", "--bare", ROOT, root / "given/rlshm.git"], check=True)
    return root


@pytest.fixture
def inside(base, tmp_path):
    """Runs a script in a copy of the base, and ends all that it has started."""
    subprocess.run(["cp", "-a", base, tmp_path / "root"], check=True)
    passed_on = {
        key: value for key, value in os.environ.items() if re.match(r"(?i)PIP_(INDEX|TRUST)|\w+_proxy", key)
    }
    environment = passed_on | {
        "PATH": "/venv/bin:/usr/sbin:/usr/bin",
        "PIP_CERT": SETTINGS[-1],
        "HOME": "/root",
    }

    def run(script):
        enter = [
            "unshare",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
            f"--root={tmp_path}/root",
            "--mount-proc",
        ]
        found = subprocess.run(
            [*enter, "sh", "-exc", script], env=environment, stdout=subprocess.PIPE, text=True
        )
        assert found.returncode == 0, found.stdout
        return found.stdout

    assert not re.search(r"-dev\b|gcc\b(?!-)|liburing|hwloc", run("python3 -m venv /venv; dpkg-query -W"))
    yield run
    shutil.rmtree(tmp_path / "root")


def assert_it_learns(inside, command, more=""):
    text = inside(
        f"""export RLSHM_SOCKET=/tmp/socket
        {command} serve --state-dir /tmp/state &
        until {command} ls; do sleep 0.1; done
        python /given/linear.py; {command} checkpoint linear; {command} doctor; {command} ls linear; {more}"""
    )
    assert float(re.search(r"mean reward is (\S+),", text)[1]) > 0.6 and "version 100" in text
    return text


def test_the_wheel(inside):
    inside("pip install /given/*.whl")
    assert_it_learns(inside, "/venv/bin/rlshm")


def test_the_debian_package_serves_c_and_python_clients(inside):
    inside(
        "apt-get update; apt-get install -y --no-install-recommends /given/*.deb; pip install /given/*.whl"
    )
    assert "pulled version 1" in assert_it_learns(inside, "/usr/bin/rlshm", "/given/client")
    assert not re.search(r"-dev\b", inside("dpkg-query -W"))
    files = inside("dpkg -L rlshm")
    assert all(each in files for each in ("man1/rlshm.1", "completions/rlshm", "rlshm@.service", "rlshm.h"))
    assert "licenses/liburing.copyright" in files


def test_pip_from_a_git_url_with_the_packages_that_the_guide_names(inside):
    packages = re.search(
        r"sudo apt install (git .*?)\n", (ROOT / "docs/guide.md").read_text().replace("\\\n", "")
    )[1]
    inside(f"apt-get update; apt-get install -y --no-install-recommends {packages}")
    inside("pip install git+file:///given/rlshm.git")
    assert_it_learns(inside, "/venv/bin/rlshm")
