"""The examples, the documentation's samples and the installed package, run as a user runs them."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from processes import BUILD, ROOT

import rlshm

pytestmark = [pytest.mark.unsanitized, pytest.mark.timeout(700)]


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def test_cartpole_is_solved_though_each_kind_of_process_is_killed():
    text = output(sys.executable, ROOT / "examples" / "cartpole.py", "--chaos")
    assert re.findall(r"killed (\w+)", text) == ["generator", "trainer", "supervisor"]
    assert float(re.search(r"solved: mean return ([\d.]+)", text)[1]) >= 400


def test_collectors():
    text = output(sys.executable, ROOT / "examples" / "collectors.py")
    assert text == "3 collectors took version 11; the buffer has 10000 rows\n"


def example(name, *arguments):
    return output(sys.executable, ROOT / "examples" / name, *arguments).splitlines()


def test_weight_sync():
    assert example("weight_sync.py") == [
        "the generator had the learner's weights after each of 3 steps",
        "rows from two ranks came back as columns",
    ]


@pytest.mark.parametrize("place", ["memory", "file"])
def test_shared_tensors(place):
    assert example("shared_tensors.py", place) == [
        "a is [2, 32, 50, 3, 84, 84], and ranges over [[1, 1], [2, 2]]; b has 0 nonzero values"
    ]


def test_rollout_store():
    found, missing, resumed = example("rollout_store.py")
    assert found.startswith("rollout 3 has a mean reward of 0.") and missing.startswith(
        'key "rollout/10": nothing'
    )
    assert resumed == "resumed from rollout 4; the same model: True"


def test_rank_update():
    assert example("rank_update.py") == [
        "8 members over 4 ranks: 4 have one process's update",
        "4 members over 3 ranks: 3 have one process's update",
        "3 ranks: distributed rollout failed: rank 1: ValueError: no reward",
    ]


def test_grpo_learns_and_applies_each_group_once_though_each_process_is_killed():
    *progress, rewards, groups = example("grpo.py", "--chaos")
    first, last = map(float, re.findall(r"\d\.\d+", rewards))
    assert sum(line.startswith("killed") for line in progress) == 3 and last > first + 0.2
    assert re.fullmatch(
        r"of 60 groups, 60 were applied, in 60 uses; 0 were stale, and [1-9]\d* were .*", groups
    )


def test_ape_x_keeps_its_ratio_and_stores_each_frame_once():
    text = output(sys.executable, ROOT / "examples/apex.py", "--capacity=10000", "--batch=32", "--updates=40")
    steps, megabytes = map(int, re.search(r"40 updates, (\d+) steps, table of (\d+) MB", text).groups())
    assert abs((steps - 500) * 8 - 40 * 32) <= 2048 + 64 and megabytes < 85  # whole, they would be 565


def test_a_torchrl_script_learns():
    text = output(sys.executable, ROOT / "examples/torchrl_dqn.py")
    assert int(re.search(r"workers' mean return is (\d+)", text)[1]) >= 150


def test_a_stable_baselines3_script_learns():
    assert (
        int(re.search(r"mean return (-\d+)", output(sys.executable, ROOT / "examples/sb3_sac.py"))[1]) > -500
    )


def test_the_c_client_shares_its_data_with_python(service):
    assert output(BUILD / "client") == "sampled steps 0 to 3\npulled version 1: 1 2 3\n"
    job = rlshm.attach("from-c")
    assert job.table("replay").read([3])["observation"].tolist() == [[3, 0]]
    assert job.weights("policy").view()["bias"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/python.md",
        "docs/checkpoints.md",
        "docs/replay.md",
        "docs/rollouts.md",
        "docs/moving.md",
    ],
)
def test_the_python_samples_of_a_page_run_in_order(start_service, tmp_path, page):
    start_service("--state-dir", tmp_path / "state")
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    (tmp_path / "samples.py").write_text("\n".join(samples))
    output(sys.executable, tmp_path / "samples.py")


def test_the_library_needs_little_and_exports_only_its_header():
    library = BUILD / "lib" / "librlshm.so"
    needed = re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "-d", library))
    assert all(name.startswith(("libc.", "libm.", "ld-linux", "liburing.", "libxxhash.")) for name in needed)
    exported = set(re.findall(r" T (\w+)", output("nm", "-D", "--defined-only", library)))
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include" / "rlshm.h").read_text(), flags=re.DOTALL)
    assert exported == set(re.findall(r"\b(rlshm_\w+)\(", header))


def test_pip_install_gives_a_command_and_a_module(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns("build", ".*"))
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    output(sys.executable, "-m", "venv", environment)
    output(environment / "bin" / "pip", "install", ".", cwd=source, env=clean)
    shutil.rmtree(source)
    script = f"""
import importlib.metadata, subprocess, rlshm
assert rlshm.__file__.startswith("{environment}") and rlshm.__version__ == importlib.metadata.version("rlshm")
with rlshm.serve():
    table = rlshm.attach("installed").table("replay", capacity=5)
    table.append({{"x": 7}})
    assert table.sample(1)["x"] == 7
    subprocess.run(["{environment}/bin/rlshm", "status"], check=True)
"""
    assert "1 of 5 rows" in output(environment / "bin" / "python", "-c", script, cwd=tmp_path, env=clean)


def test_an_installed_copy_has_its_units_and_is_found_by_pkg_config_and_cmake(service, tmp_path):
    prefix, project = tmp_path / "prefix", tmp_path / "project"
    output("cmake", "--install", BUILD, "--prefix", prefix)
    for unit in ("system/rlshm@.service", "user/rlshm.service"):
        text = (prefix / "lib/systemd" / unit).read_text()
        assert f"ExecStart={prefix}/bin/rlshm serve" in text and "SystemCallFilter=@system-service" in text
    found = next(prefix.rglob("rlshm.pc")).parent
    flags = output("pkg-config", "--cflags", "--libs", "rlshm", env=os.environ | {"PKG_CONFIG_PATH": found})
    output("cc", ROOT / "examples/client.c", "-o", tmp_path / "client", *flags.split())
    project.mkdir()
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(user C)\nfind_package(rlshm 0.1 REQUIRED)\n"
        f"add_executable(client {ROOT}/examples/client.c)\ntarget_link_libraries(client rlshm::rlshm)"
    )
    output("cmake", "-G", "Ninja", "-B", project, "-S", project, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", project)
    assert "pulled version 1" in output(project / "client")


def test_the_wheel_carries_its_libraries_and_passes_the_gpu_suite_on_the_cpu(tmp_path):
    clean = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "MAKEFLAGS")}
    text = output(
        "make", "test-gpu", f"DIST={tmp_path}", f"VENV={sys.prefix}", "ARGS=--rehearse", cwd=ROOT, env=clean
    )
    assert "| publish" in text and " passed" in text
    (wheel,) = tmp_path.glob("rlshm-*-cp311-abi3-manylinux_2_34*.whl")
    assert wheel.stat().st_size < 50e6
    installed = ROOT / "build" / "installed"
    for program in ("bin/rlshm", "_core.abi3.so"):
        found = re.findall(r"(\S+) => (\S+)", output("ldd", installed / "rlshm" / program))
        assert {name for name, path in found if not path.startswith(str(installed))} <= {
            "libc.so.6",
            "libm.so.6",
        }
    plugins = {path.name for path in (BUILD / "lib").glob("librlshm_*.so")}
    assert {path.name for path in installed.glob("rlshm/lib/librlshm_*.so")} >= plugins
