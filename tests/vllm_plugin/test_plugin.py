"""What the entry point does to a vLLM that does not use rlshm."""

import os
import sys

from processes import output

REGISTERED = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
import _rlshm_vllm
_rlshm_vllm.register()

from vllm.config.load import LoadConfig
from vllm.distributed.weight_transfer import factory
from vllm.model_executor.model_loader import get_model_loader_cls
assert "rlshm" in factory.WeightTransferEngineFactory._registry
assert "rlshm" in factory.WeightTransferTrainerFactory._registry
assert get_model_loader_cls(LoadConfig(load_format="rlshm"))
print(sorted(name for name in sys.modules if "rlshm" in name), "librlshm" in open("/proc/self/maps").read())
print(factory.WeightTransferTrainerFactory._resolve_engine("rlshm").__module__)
"""


def test_the_names_are_registered_and_rlshm_is_imported_only_when_one_is_chosen():
    lines = output(sys.executable, "-c", REGISTERED).splitlines()
    assert lines[-2:] == ["['_rlshm_vllm'] False", "rlshm.vllm"]


def test_a_vllm_without_weight_transfer_is_left_alone(tmp_path):
    (tmp_path / "vllm.py").touch()
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    code = "import _rlshm_vllm; print(_rlshm_vllm.register())"
    assert output(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": path}) == "None\n"
