"""`make test-gpu`: the installed wheel on real GPUs. It needs only PyTorch, NumPy and pytest."""

import gc
import subprocess
import sys

import pytest
from processes import Remote

import rlshm

FINDINGS = []


def pytest_addoption(parser):
    parser.addoption(
        "--rehearse", action="store_true", help="with the CPU for a GPU, to check the tests themselves"
    )


def pytest_collection_modifyitems(items):
    """The driver's checks need a process that has not opened the GPU, and the benchmarks come last."""
    items.sort(key=lambda item: (item.path.name != "test_driver.py", "speed" in item.path.name))


def pytest_terminal_summary(terminalreporter):
    for line in ["", "| What | Found |", "|---|---|", *FINDINGS] if FINDINGS else []:
        terminalreporter.write_line(line)


@pytest.fixture
def found():
    """Adds a line to the table."""
    return lambda what, value: FINDINGS.append(f"| {what} | {value} |")


@pytest.fixture(scope="session")
def gpus(request):
    if request.config.getoption("rehearse"):
        return ["cpu"]
    # In another process, since the first check needs one that has not opened the GPU.
    count = int(
        subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
    )
    if count == 0:
        pytest.skip("PyTorch finds no GPU")
    return [f"cuda:{ordinal}" for ordinal in range(count)]


@pytest.fixture
def hardware(gpus):
    if gpus == ["cpu"]:
        pytest.skip("this asks the driver, so it cannot be rehearsed")


def release(gpus):
    if gpus != ["cpu"] and "torch" in sys.modules:
        gc.collect()
        rlshm.release_gpu_memory()
        sys.modules["torch"].cuda.empty_cache()


@pytest.fixture
def supervisor(gpus, tmp_path):
    with rlshm.serve(state_dir=tmp_path) as running:
        yield running
    release(gpus)


@pytest.fixture
def job(supervisor):
    return rlshm.attach("gpu", framework="torch")


@pytest.fixture
def fleeting_job(gpus):
    """A job that is not saved when its supervisor stops."""
    with rlshm.serve(state_dir="none"):
        yield rlshm.attach("gpu", framework="torch")
    release(gpus)


@pytest.fixture
def process(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=":")
    started = []

    def start(code, **values):
        started.append(Remote(None))
        started[-1].run(code, **values)
        return started[-1]

    yield start
    for each in started:
        each.kill()
