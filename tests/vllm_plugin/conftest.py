"""`make test-vllm`: the plug-in in the installed vLLM, which finds it by its entry point."""

import os
import tempfile
import tomllib
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

# vLLM and transformers read these when they are imported. They keep both off the network.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_DO_NOT_TRACK="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    VLLM_LOGGING_LEVEL="WARNING",
    VLLM_LOGGING_STREAM="ext://sys.stderr",  # A Remote answers on its standard output.
    OMP_NUM_THREADS="1",
)


@pytest.fixture(scope="session", autouse=True)
def installed(tmp_path_factory):
    """Gives new processes the entry points and packages that pyproject.toml declares, as pip would."""
    project, site = tomllib.loads((ROOT / "pyproject.toml").read_text()), tmp_path_factory.mktemp("site")
    version = project["project"]["version"]
    metadata = site / f"rlshm-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: rlshm\nVersion: {version}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["project"]["entry-points"].items():
            print(
                f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file
            )
    for package in map(Path, project["tool"]["scikit-build"]["wheel"]["packages"]):
        if package.name != "rlshm":  # That one comes from the build, with its extension.
            (site / package.name).symlink_to(ROOT / package)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, [os.environ["PYTHONPATH"], site, HERE])))
        patch.syspath_prepend(site)
        yield


@pytest.fixture(scope="session", autouse=True)
def service():
    from processes import Service

    with tempfile.TemporaryDirectory(prefix="rlshm-test.", dir="/tmp") as directory:
        os.environ["RLSHM_SOCKET"] = f"{directory}/socket"
        running = Service(os.environ["RLSHM_SOCKET"], ["--memory", "1G"])
        yield running
        running.stop()


@pytest.fixture
def job(service):
    import rlshm

    return rlshm.attach("test", framework="torch", mode="replace", force=True)


@pytest.fixture
def weights(job):
    return job.weights("policy")


@pytest.fixture(scope="session")
def pool(installed, service):
    """Two processes that have imported vLLM, which takes long. Tests make engines of one or both."""
    from processes import Remote

    remotes = [Remote(None) for _ in range(2)]
    for remote in remotes:
        remote.patience_s = 300
        remote.start("import cpu_worker as worker, trainers")
    for remote in remotes:
        remote.result()
    yield remotes
    for remote in remotes:
        remote.kill()


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(600))
