"""What language models use, with tensors or weights on a GPU: streams, kept versions, adapters and queues."""

import asyncio
import copy
import os
import signal

import pytest
import torch

import rlshm
import rlshm.aio

PLACES = pytest.mark.parametrize("on_gpu", [False, True], ids=["host", "gpu"])


@pytest.fixture
def weights(job, gpus, on_gpu):
    return job.weights("policy", device=gpus[0] if on_gpu and gpus != ["cpu"] else None)


def llama(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).to(device).eval()


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for key, value in wanted.items():
        assert got[key].dtype == value.dtype and torch.equal(got[key].cpu(), value.cpu()), key


@PLACES
def test_a_stream_may_reuse_one_tensor_while_kernels_are_queued(weights, gpus):
    reused, like = torch.empty(2048, 2048, device=gpus[0]), {str(n): (2048, 2048) for n in range(12)}
    casts = {"3": torch.float32, "*": torch.bfloat16}
    for version in range(1, 5):
        entries = ((key, reused.fill_(version).add_(int(key))) for key in like)
        assert weights.publish(entries, like=like, dtype=casts) == version
        wanted = {k: torch.full(s, version + int(k), dtype=casts.get(k, casts["*"])) for k, s in like.items()}
        assert_same(weights.view(), wanted)


@PLACES
def test_blocks_and_ranges_make_a_tensor_and_a_gap_publishes_nothing(weights, gpus):
    whole = torch.randn(300, 70, device=gpus[0])
    with weights.publishing(like={"blocks": whole.shape, "ranges": whole.shape}) as draft:
        for first in range(0, 70, 32):
            draft["blocks"] = rlshm.Shard(whole[:, first : first + 32], whole.shape, (0, first))
        for first in range(0, whole.numel(), 999):
            draft["ranges"] = rlshm.Shard(whole.ravel()[first : first + 999].cpu(), whole.shape, first)
    with pytest.raises(rlshm.SchemaError, match="ranges"):
        weights.publish(iter([("blocks", whole * 2)]))
    assert_same(weights.view(), {"blocks": whole, "ranges": whole})


@PLACES
def test_a_kept_version_outlives_a_kill_and_a_restore_and_rolls_back(supervisor, job, weights, gpus):
    first, reader = llama(gpus[0]), llama(gpus[0])
    weights.publish(first.state_dict().items(), like=first)
    weights.keep("reference")
    for _ in range(4):
        weights.publish(last := llama(gpus[0]))
    os.kill(supervisor.pid, signal.SIGKILL)
    job.checkpoint("saved")
    weights.release("reference")
    job.restore("saved")
    for wanted, version in (last, None), (first, "reference"):
        weights.pull(reader, version=version)
        assert_same(reader.state_dict(), wanted.state_dict())
    reader = llama(gpus[0])
    assert weights.rollback("reference") == weights.bind(reader)
    assert_same(reader.state_dict(), first.state_dict())


@PLACES
@pytest.mark.parametrize("load", ["pull", "bind"])
def test_a_merged_lora_reaches_a_critics_trunk(weights, gpus, load):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(gpus[0]), peft.LoraConfig(r=2, init_lora_weights=False))
    weights.publish(model, merge=True)
    critic = torch.nn.ModuleDict({"trunk": llama("cpu").model, "head": torch.nn.Linear(32, 1)}).to(gpus[0])
    getattr(weights, load)(critic, strict=False, rename=lambda key: key.replace("trunk", "model"))
    assert_same(critic.trunk.state_dict(), model.merge_and_unload().model.state_dict())


@PLACES
@pytest.mark.parametrize("fused", [False, True])
def test_a_fresh_optimizer_goes_on_as_the_stored_one(weights, gpus, fused):
    def step(model, optimizer):
        model(torch.ones(3, device=gpus[0])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = torch.nn.Linear(3, 2).to(gpus[0])
    step(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.25, fused=fused))
    weights.publish(optimizer)
    twin = copy.deepcopy(model)
    weights.pull(fresh := torch.optim.AdamW(twin.parameters(), fused=fused))
    step(model, optimizer), step(twin, fresh)
    assert_same(twin.state_dict(), model.state_dict())


def test_asyncio_calls_wait_for_the_callers_stream(job, gpus):
    async def main():
        queue, weights = rlshm.aio.wrap(job.queue("rollouts")), rlshm.aio.wrap(job.weights("policy"))
        with torch.cuda.stream(None if gpus == ["cpu"] else torch.cuda.Stream()):
            tokens = torch.zeros(5, device=gpus[0])
            for value, call in enumerate([queue.put, weights.publish], 1):
                if gpus != ["cpu"]:
                    torch.cuda._sleep(200_000_000)
                await call({"tokens": tokens.fill_(value)})
        await queue.put_many([{"tokens": tokens[:3]}])
        async with await queue.take(2, stack=True) as lease:
            assert lease.batch["tokens"].tolist() == [[1] * 5, [2, 2, 2, 0, 0]]
        assert weights.sync.view()["tokens"].tolist() == [2] * 5

    asyncio.run(main())
