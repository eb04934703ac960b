"""A whole engine on a GPU, which must generate what one that loaded the same weights from disk does."""

import pytest
import torch
from engines import new_model
from processes import Remote

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="vLLM's wheel generates only on a GPU, and there is none here"
)

START = """
import vllm
llm = vllm.LLM(folder, skip_tokenizer_init=True, gpu_memory_utilization=0.2, enable_prefix_caching=False,
               distributed_executor_backend="mp", weight_transfer_config={"backend": "rlshm"}, **arguments)
def generate():
    sampling = vllm.SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, detokenize=False)
    return list(llm.generate({"prompt_token_ids": [5, 6, 7]}, sampling)[0].outputs[0].token_ids)
"""
SEND = """
from trainers import connect
from vllm.distributed.weight_transfer.clients import LLMWeightSyncClient
connect(rlshm.open(handle, framework="torch"), LLMWeightSyncClient(llm)).send_weights()
"""


@pytest.fixture
def start():
    started = []

    def start(folder, **arguments):
        started.append(engine := Remote(None))
        engine.patience_s = 500
        engine.run(START, folder=str(folder), arguments=arguments)
        return engine

    yield start
    for engine in started:
        engine.process.stdin.close()  # vLLM ends its workers as the interpreter exits.
        engine.process.wait(60)


@pytest.mark.parametrize("device", [None, "cuda:0"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_an_updated_engine_and_a_restarted_one_generate_the_same(start, job, tmp_path, kind, device):
    for seed in (0, 1):
        new_model(kind, seed).save_pretrained(tmp_path / str(seed))
    wanted = start(tmp_path / "1").run("generate()")
    weights = job.weights("policy", device=device)
    weights.publish(new_model(kind, 1))

    engine = start(tmp_path / "0")
    assert engine.run("generate()") != wanted
    engine.run(SEND, handle=weights.handle)
    assert engine.run("generate(), llm.get_weight_version()") == (wanted, "1")

    restarted = start(
        tmp_path / "0", load_format="rlshm", model_loader_extra_config={"weights": weights.handle}
    )
    assert restarted.run("generate()") == wanted
