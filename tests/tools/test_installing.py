"""The library, pip, `cmake --install` and the wheel, on this machine. tests/packages/ uses a bare one."""

import os
import re
import shutil
import sys

import pytest
from processes import BUILD, ROOT, output

pytestmark = [pytest.mark.unsanitized, pytest.mark.timeout(700)]


def test_the_library_needs_little_and_exports_only_its_header():
    library = BUILD / "lib" / "librlshm.so"
    needed = re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "-d", library))
    assert all(
        name.startswith(("libc.", "libm.", "ld-linux", "liburing.", "libxxhash.", "liblz4.", "libzstd."))
        for name in needed
    )
    exported = set(re.findall(r" T (\w+)", output("nm", "-D", "--defined-only", library)))
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include" / "rlshm.h").read_text(), flags=re.DOTALL)
    assert exported == set(re.findall(r"\b(rlshm_\w+)\(", header))


@pytest.mark.long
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
        "cmake_minimum_required(VERSION 3.25)\nproject(user C)\nfind_package(rlshm 0.2 REQUIRED)\n"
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
    (notices,) = installed.glob("rlshm-*.dist-info/licenses")
    listed = dict(re.findall(r"^(\S+): .* See (\S+)\.$", (notices / "NOTICE").read_text(), re.MULTILINE))
    assert set(listed) == {path.name for path in installed.glob("rlshm.libs/*")} and len(listed) >= 5
    assert all("copyright" in (notices / name).read_text().lower() for name in listed.values())
    assert (notices / "LGPL-2.1").exists()  # libnuma's
    plugins = {path.name for path in (BUILD / "lib").glob("librlshm_*.so")}
    assert {path.name for path in installed.glob("rlshm/lib/librlshm_*.so")} >= plugins
