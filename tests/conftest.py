import itertools
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import restricted
from processes import Faults, Remote, Service

import rlshm


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    config.addinivalue_line("markers", "unsanitized: measures or builds something that a sanitizer disturbs")
    config.addinivalue_line(
        "markers", "alone: measures or changes the whole machine, so it runs beside no other"
    )
    config.addinivalue_line("markers", "long: takes too long for CI, so `make test-long` runs it")
    config.addinivalue_line("markers", "root: needs root, and says why")


def pytest_addoption(parser):
    parser.addoption("--restricted", choices=["ordinary-user", "no-io_uring"], help="see restricted.py")


def pytest_collection_finish(session):
    if how := session.config.getoption("restricted"):
        restricted.enter(how)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("root"):
        if os.geteuid() != 0:
            pytest.skip(f"needs root {marker.args[0]}")


@pytest.fixture(autouse=True)
def own_state_home(tmp_path_factory, monkeypatch):
    """A supervisor with no --state-dir keeps out of the user's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state-home"))


@pytest.fixture
def directory():
    """Short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="rlshm-test.", dir="/tmp") as path:
        yield Path(path)


@pytest.fixture
def start_service(directory, monkeypatch):
    started = []
    monkeypatch.setenv("RLSHM_SOCKET", str(directory / "socket"))

    def start(*arguments, faults=False, **options):
        points = Faults(directory / "supervisor-faults") if faults else None
        started.append(Service(directory / "socket", arguments, points, **options))
        return started[-1]

    yield start
    for service in started:
        service.stop()


@pytest.fixture
def service(start_service):
    """A supervisor that must not crash by itself. Tests that crash it use start_service."""
    running = start_service("--memory", "1G")
    yield running
    assert running.status()["restarts"] == 0


@pytest.fixture
def job(service):
    return rlshm.attach("test")


@pytest.fixture
def remote(directory):
    started, numbers = [], itertools.count()

    def start(faults=False, **values):
        started.append(Remote(Faults(directory / f"faults-{next(numbers)}") if faults else None))
        started[-1].run("None", **values)
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def small_disk(state):
    """Makes the state directory a file system of that size. Ask for it before `boot`, which ends first."""
    state.mkdir()
    yield lambda size: subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", state], check=True
    )
    if state.is_mount():
        subprocess.run(["umount", "--lazy", state], check=True)


@pytest.fixture
def boot(start_service, state):
    """Starts a supervisor on the test's state directory, as often as it is called."""
    return lambda *arguments, **options: start_service(
        "--state-dir", state, "--memory", "2G", *arguments, **options
    )
