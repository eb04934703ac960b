"""Mirrors, deferred writes and binds under PyTorch's own CUDA graphs, and the examples."""

import copy
import gc
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from mirrored import check_random_table
from processes import ROOT, output
from rows import assert_uniform, assert_whole, row, rows, stored, tree_map

import rlshm

pytestmark = pytest.mark.usefixtures("hardware")


def as_numpy(tree):
    return tree_map(lambda leaf: leaf.cpu().numpy(), dict(tree))


def on_gpu(tree):
    return tree_map(lambda leaf: torch.as_tensor(leaf).cuda(), tree)


def captured(action):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = action()
    return graph, result


def test_a_mirror_gives_the_hosts_rows_for_every_type_with_returns_and_frames(job):
    for seed in range(70):
        check_random_table(job, seed, lambda tensor: tensor.cpu())


def test_each_replay_draws_fresh_rows(job):
    table = job.table("replay", 300)
    table.extend(rows(1, 0, 100))
    mirror = table.mirror("cuda:0")
    table.seed(1)
    out = mirror.sample(30_000)
    graph, new = captured(lambda: (mirror.sample(30_000, out=out), mirror.sample(30_000))[1])
    seen = []
    for first in (100, 250, 400):
        table.extend(rows(1, first, 150))
        mirror.refresh()
        graph.replay()
        for batch in (out, new):
            assert_whole(as_numpy(batch))
            assert_uniform(batch.ids.cpu().numpy(), table.ids().tolist())
            seen.append(batch.ids[:20].remainder(150).tolist())
    assert len(set(map(tuple, seen))) == 6


def test_rows_that_are_lapped_while_their_copy_waits_are_dropped(job):
    table = job.table("replay", 100, like=row(1, 0))
    mirror = table.mirror("cuda:0")
    graph, batch = captured(lambda: mirror.sample(3000))
    table.extend(rows(1, 0, 20))
    torch.cuda._sleep(500_000_000)
    mirror.refresh()
    table.extend(rows(1, 20, 336 + 8))  # the ring has 256 spare slots
    graph.replay()
    assert torch.equal(batch["next"]["serial"], batch.ids) and set(batch.ids.tolist()) == set(range(8, 20))


@pytest.mark.parametrize(("capacity", "envs"), [(32768, 4096), (100_000, 1024), (1_000_000, 4096)])
def test_a_host_that_runs_ahead_of_a_slow_graph_never_laps_its_own_copies(job, capacity, envs):
    table, step = job.table("replay", capacity), rows(1, 0, envs)
    table.extend(step)
    mirror, least = table.mirror("cuda:0"), torch.zeros((), dtype=torch.int64, device="cuda")
    graph, _ = captured(
        lambda: (torch.minimum(least, mirror.sample(1024).ids.min(), out=least), torch.cuda._sleep(2_000_000))
    )
    for _ in range(600):
        table.extend(step)
        mirror.refresh()
        graph.replay()
    assert least == 0


def test_graphs_of_one_mirror_run_side_by_side(job):
    table = job.table("replay", 5000)
    table.extend(rows(1, 0, 5000))
    mirror, streams = table.mirror("cuda:0"), [torch.cuda.Stream() for _ in range(2)]
    graphs = [captured(lambda: mirror.sample(256)) for _ in streams]
    for _ in range(50):
        torch.cuda._sleep(1_000_000)
        for stream, (graph, _) in zip(streams, graphs, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(batch["next"]["serial"], batch.ids) for _, batch in graphs)


def test_a_missing_gpu_and_a_forked_child_are_named_as_the_cause(job, gpus):
    table = job.table("replay", 10)
    table.append(row(1, 0))
    mirror, missing = table.mirror("cuda:0"), f"cuda:{len(gpus)}"
    assert mirror.sample(0).ids.shape == (0,) and mirror.sample(1).ids.is_cuda
    for call in (lambda: table.mirror(missing), lambda: table.sample(1, device=missing)):
        with pytest.raises(rlshm.SchemaError, match=f"there is no {missing}"):
            call()
    if not (child := os.fork()):
        try:
            mirror.sample(1)
        finally:
            os._exit("use spawn" in str(sys.exception()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.parametrize("alpha", [None, 0.5], ids=["by the kernel", "by the host"])
def test_no_row_is_torn_while_writers_lap_the_ring(job, process, alpha):
    table = job.table("replay", 3000, like=row(1, 0, 512), alpha=alpha)
    handle, mirror = table.handle, table.mirror("cuda:0")
    writers = [process("table = rlshm.open(handle)", handle=handle, number=number) for number in range(1, 5)]
    for writer in writers:
        writer.start("step = rows(number, 0, 70, 512)\nwhile True: table.extend(step)")
    for _ in range(1000):
        batch = mirror.sample(2048)
        first = batch["next"]["serial"] * 1000 + batch["writer"]
        assert (batch["payload"] == first[:, None] + torch.arange(512, device="cuda")).all()
    [writer.stop() for writer in writers]
    assert table.rows_written > 10 * table.capacity
    assert set(mirror.sample(100_000).ids.tolist()) == set(table.ids().tolist())


def test_a_deferred_write_does_not_wait_and_has_the_rows_as_they_were(job):
    table = job.table("replay", 10_000, alpha=1.0)
    envs, step = table.writer(4096), on_gpu(rows(1, 0, 4096))
    mask, priority = step["next"]["serial"] % 3 > 0, step["next"]["serial"].float()
    envs.append(step, mask, priority=priority)
    torch.cuda._sleep(500_000_000)
    envs.append(step, mask, priority=priority, wait=False)
    assert not torch.cuda.current_stream().query() and len(table) == 2730
    step["payload"].zero_()
    envs.flush()
    assert len(stored(rlshm.open(table.handle)).ids) == 2 * 2730


def test_a_wait_for_the_gpu_honours_the_timeout(job):
    weights, state = job.weights("policy"), {"x": torch.zeros(3, device="cuda")}
    weights.publish({"x": torch.ones(3)})
    torch.cuda._sleep(4_000_000_000)
    with pytest.raises(rlshm.Timeout):
        weights.pull(state, timeout=0.1)
    assert not state["x"].any()


def network():
    layers = [
        torch.nn.Linear(64, 64),
        torch.nn.BatchNorm1d(64),
        torch.nn.Linear(64, 64),
        torch.nn.Linear(64, 64),
    ]
    layers[3].weight = layers[2].weight
    layers[1].running_mean.normal_()
    return torch.nn.Sequential(*layers).cuda().eval().requires_grad_(False)


@pytest.mark.parametrize(
    "kept", [{}, {"device": "cuda:0"}, {"device": "cuda:0", "legacy_ipc": True}], ids=str
)
def test_a_graph_follows_each_bind(job, kept):
    weights, model, inputs = job.weights("policy", **kept), network(), torch.randn(8, 64, device="cuda")
    model[3].weight = torch.nn.Parameter(model[3].weight.clone(), requires_grad=False)
    weights.publish(network())
    weights.bind(model)
    model(inputs)
    addresses, copy_of_bias = [each.data_ptr() for each in model.parameters()], torch.empty(64, device="cuda")

    def forward():
        with pytest.raises(rlshm.SchemaError, match="CUDA graph"):
            weights.bind(model)
        copy_of_bias.copy_(model[0].bias)  # a memcpy node
        return model(inputs)

    graph, outputs = captured(forward)
    for number in range(8):
        published = network()
        state = published.state_dict()
        weights.publish(dict(reversed(state.items())) if number in (3, 4) else published)
        weights.bind(model)
        graph.replay()
        torch.testing.assert_close((outputs, copy_of_bias), (published(inputs), published[0].bias))
    assert addresses == [each.data_ptr() for each in model.parameters()]
    clone = copy.deepcopy(model)
    weights.publish(newest := network())
    weights.bind(clone)
    torch.testing.assert_close((clone(inputs), model(inputs)), (newest(inputs), published(inputs)))


def test_torch_compile_follows_each_bind_without_recording_again(job):
    weights, model, inputs = (
        job.weights("policy", device="cuda:0"),
        network(),
        torch.randn(8, 64, device="cuda"),
    )
    compiled = torch.compile(model, backend="cudagraphs")
    for _ in range(6):
        weights.publish(published := network())
        weights.bind(compiled)
        with torch.no_grad():
            torch.testing.assert_close(compiled(inputs), published(inputs))
    manager = torch._inductor.cudagraph_trees.get_container(0).tree_manager
    assert sum(map(len, manager.roots.values())) == 1


def test_no_thread_and_no_finalizer_ruins_a_capture(job):
    table, weights, on_host = (
        job.table("replay", 5000),
        job.weights("gpu", device="cuda:0"),
        job.weights("host"),
    )
    table.extend(rows(1, 0, 5000, 512))
    for each in (weights, on_host):
        each.publish(network())
    weights.bind(bound := network())
    writer = job.table("other", 100).writer()
    writer.extend(on_gpu(rows(1, 0, 5)), wait=False)
    held = [weights.view(), on_host.view(device="cuda:0"), table.mirror("cuda:0"), bound, writer, on_host]
    del bound, writer, on_host, each
    mirror, batches = table.mirror("cuda:0"), table.batches(4000, device="cuda:0", prefetch=50)
    next(batches)

    def work():
        held.pop()
        dropper = threading.Thread(target=lambda: (held.clear(), gc.collect()))
        dropper.start()
        dropper.join()
        with pytest.raises(rlshm.SchemaError, match="CUDA graph"):
            next(batches)
        batch = mirror.sample(64)
        time.sleep(0.2)  # the prefetching thread allocates and copies meanwhile
        return batch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):  # not torch.cuda.graph(), whose start lets the thread finish
        graph.capture_begin()
        batch = work()
        graph.capture_end()
    graph.replay()
    for each in (batch, next(batches)):
        assert_whole(as_numpy(each))
    assert len(job.table("other")) == 5


def test_a_mirror_on_a_full_gpu_is_refused_and_a_closed_one_gives_its_memory_back(job):
    table = job.table("replay", 100_000, like={"obs": torch.zeros(1000)})
    table.mirror("cuda:0").close()
    free = torch.cuda.mem_get_info()[0]
    with table.mirror("cuda:0") as mirror:
        assert free - torch.cuda.mem_get_info()[0] >= mirror.nbytes > 4e8
    filler = torch.empty(torch.cuda.mem_get_info()[0] - (200 << 20), dtype=torch.uint8, device="cuda")
    with pytest.raises(rlshm.NoSpace, match=r"needs 4\d\d.* MiB .* fields="):
        table.mirror("cuda:0")
    assert filler.nbytes > free - (210 << 20)


def test_a_process_that_has_lost_its_gpu_is_told_so_and_harms_nothing(job, process):
    table, weights = job.table("replay", 100), job.weights("policy", device="cuda:0")
    table.extend(rows(1, 0, 50))
    weights.publish({"x": torch.ones(1000)})
    victim = process(
        "import torch; mirror = table.mirror(0); out = mirror.sample(8)", table=table, weights=weights
    )
    victim.run("state = {'x': torch.zeros(1000).cuda()}; weights.view()['x'].zero_()")
    victim.run("try: torch.cuda.synchronize()\nexcept RuntimeError: pass")
    for call in ("mirror.sample(8, out=out)", "weights.publish(state)", "table.extend(out)"):
        with pytest.raises(rlshm.Error, match="the GPU is lost to this process"):
            victim.run(call)
    assert len(table) == 50 and weights.version == 1 and weights.view()["x"].all()


def test_the_fast_td3_example_learns(found):
    line = output(sys.executable, ROOT / "examples/fast_td3.py").strip()
    first, last = map(float, re.findall(r"-?\d\.\d+", line))
    found("`examples/fast_td3.py`", line)
    assert line.startswith("on cuda") and first < 0.5 and last > 0.75


def test_the_demo_learns_on_the_gpu_through_its_kills(found):
    pytest.importorskip("gymnasium", reason="the demo needs Gymnasium")
    lines = output(sys.executable, ROOT / "examples/cartpole.py", "--chaos").splitlines()
    found("`make demo ARGS=--chaos`", lines[-1])
    assert lines[0] == "learning on cuda:0" and lines[-1].startswith("solved")
    assert sum(line.startswith("killed") for line in lines) == 3


@pytest.mark.skipif(not shutil.which("nvcc"), reason="the example in CUDA C++ needs nvcc")
def test_the_example_on_the_cuda_runtime(supervisor, tmp_path):
    package = Path(rlshm.__file__).parent
    output(
        *("nvcc", "-arch=native", f"-I{package}/include", "-o", tmp_path / "example"),
        *(ROOT / "examples/cuda_graph.cu", f"-L{package}/lib", "-lrlshm", f"-Xlinker=-rpath,{package}/lib"),
    )
    assert output(tmp_path / "example").splitlines() == [f"version {n} scores {4 * n * n}" for n in (2, 3, 4)]
