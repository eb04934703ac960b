"""The real GPU plug-ins and helpers, on the fake driver and NCCL of tests/doubles/."""

import pytest
from processes import BUILD, ROOT


@pytest.fixture
def switches(directory, monkeypatch):
    if not (BUILD / "doubles").exists():
        pytest.skip("built without the CUDA toolkit and NCCL")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{BUILD / 'doubles'}:{BUILD / 'lib'}")
    monkeypatch.setenv("FAKE_GPU", str(directory))
    monkeypatch.setenv("RLSHM_NCCL_DEADLINE", "1s")
    monkeypatch.setenv("HWLOC_XMLFILE", str(ROOT / "tests/shm/two_sockets.xml"))
    return directory


@pytest.fixture
def service(switches, boot):
    return boot("--gpu-memory", "20M", faults=True)


@pytest.fixture
def client(service, remote):
    def start(visible="0,1,2,3", options="", **more):
        process = remote(**more)
        process.run(f"os.environ['CUDA_VISIBLE_DEVICES'] = '{visible}'; from fake_gpu import *")
        process.run(f"job = rlshm.attach('test'); weights = job.weights('policy', {options})")
        return process

    return start


@pytest.fixture
def inside(client, request, monkeypatch):
    """Calls a function of the test's module in a process on the fake driver, with its job and fake_gpu."""
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=":")
    process = client(faults=True)
    process.run("import fake_gpu, traceback")

    def call(function, *arguments):
        process.run(
            "try: result = function(job, fake_gpu, *arguments)\n"
            "except BaseException: raise AssertionError(traceback.format_exc()) from None",
            function=function,
            arguments=arguments,
        )
        return process.run("result")

    return call
