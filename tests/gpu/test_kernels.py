"""The kernels as they are compiled for real GPUs. The build itself fails if one spills registers."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
from processes import BUILD, ROOT, output

pytestmark = [
    pytest.mark.unsanitized,
    pytest.mark.skipif(
        not (BUILD / "gpu/cuda/all_kernels.h").exists(), reason="built without the CUDA toolkit"
    ),
]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_no_kernel_has_a_stack_and_those_that_copy_use_128_bit_loads(tmp_path, architecture):
    (disassembler,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    includes = [f"-I{path}" for path in (ROOT, ROOT / "include", BUILD / "gpu/cuda")]
    nvcc = re.search(r"CUDAToolkit_NVCC_EXECUTABLE:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    report = output(
        *(nvcc, "-cubin", "-O3", f"-arch={architecture}", "-Xptxas=-v", *includes),
        *("-o", tmp_path / "cubin", ROOT / "gpu/cuda/kernels.cu"),
        stderr=subprocess.STDOUT,
    )
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report) == [("0", "0")] * 5
    parts = re.split(
        r"^\.text\.rlshm_(\w+):", output(disassembler, "-c", tmp_path / "cubin"), flags=re.MULTILINE
    )
    code = dict(zip(parts[1::2], parts[2::2], strict=True))
    for kernel in ("convert", "mirror_gather"):
        assert re.search(r"\bLDG?\.E\.128", code[kernel]) and re.search(r"\bSTG?\.E\.128", code[kernel])
