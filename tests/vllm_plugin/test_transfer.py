"""Updates and starts, compared bit for bit with what vLLM's own loader makes of the same weights on disk."""

import signal
import threading
from multiprocessing.connection import Listener

import pytest
import torch
from engines import MODELS, Engine, new_model
from processes import Remote, command
from trainers import connect
from vllm.distributed.weight_transfer.base import ModuleSource

import rlshm

TENSOR_PARALLEL = {"tensor_parallel_size": 2}
SPLITS = {
    "whole": {},
    "tensors": TENSOR_PARALLEL,
    "stages": {"pipeline_parallel_size": 2},
    "experts": TENSOR_PARALLEL | {"enable_expert_parallel": True},
}
CASES = [
    (kind, split)
    for kind in MODELS
    for split in SPLITS
    if split != "experts" or kind in ("qwen3_moe", "mixtral")
]


@pytest.fixture
def make_engine(pool, tmp_path):
    return lambda kind="llama", split="tensors": Engine(pool, tmp_path, kind, **SPLITS[split])


def import_folder(path):
    assert command("import", "test", "policy", path).returncode == 0


@pytest.mark.parametrize(("kind", "split"), CASES)
def test_each_way_to_publish_gives_the_parameters_of_vllms_loader(make_engine, weights, kind, split):
    engine = make_engine(kind, split)
    wanted = {seed: engine.as_vllm_loads(seed) for seed in (3, 2, 1, 0)}
    assert wanted[0] != wanted[1]
    addresses = engine.each("worker.addresses()")

    assert connect(weights, engine, ModuleSource(new_model(kind, 1))).send_weights() == 1
    assert engine.parameters() == wanted[1] and engine.weight_version == "1"
    for pulled, own in engine.each("worker.pulled_bytes, worker.parameter_bytes()"):
        assert 0.8 * own < pulled <= own  # vLLM pads the vocabulary.

    trainer = connect(weights, engine)
    weights.publish(new_model(kind, 2))
    assert trainer.send_weights() == 2 and engine.parameters() == wanted[2]
    import_folder(engine.folder(3))
    assert trainer.send_weights() == 3 and engine.parameters() == wanted[3]
    assert engine.each("worker.addresses()") == addresses

    engine.start_from_memory(weights="test/policy")
    assert engine.parameters() == wanted[3]
    weights.publish(new_model(kind, 1))
    engine.start_from_memory(weights=weights.handle)
    assert engine.parameters() == wanted[1]
    weights.publish(new_model(kind, 2))
    trainer.send_weights()  # The trainer has not noticed the restarts.
    assert engine.parameters() == wanted[2]


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_layerwise_reload(make_engine, weights, kind):
    engine = make_engine(kind)
    wanted = engine.as_vllm_loads(1)
    engine.start(engine.folder(0), reload_mode="layerwise")
    connect(weights, engine, ModuleSource(new_model(kind, 1))).send_weights()
    assert engine.parameters() == wanted


@pytest.mark.parametrize("stored", [None, torch.bfloat16])
def test_float32_is_rounded_as_vllm_rounds_it(make_engine, weights, stored):
    engine = make_engine()
    wanted = engine.as_vllm_loads(1, torch.float32)
    engine.start(engine.folder(0), load_format="dummy")
    connect(weights, engine, ModuleSource(new_model("llama", 1, torch.float32)), dtype=stored).send_weights()
    assert engine.parameters() == wanted
    assert weights.view()["model.norm.weight"].dtype == (stored or torch.float32)


def test_weights_on_a_gpu_are_loaded_from_copies(make_engine, weights):
    """With no GPU to keep them on, the workers are told that the version is not in host memory."""
    engine = make_engine("mixtral")
    wanted = engine.as_vllm_loads(1)
    weights.publish(new_model("mixtral", 1))
    engine.each(
        "from rlshm._vllm_reading import HeldVersion; import rlshm._vllm_reading as reading\n"
        "saved = HeldVersion.tensors, reading._BATCH_BYTES\n"
        "HeldVersion.tensors, reading._BATCH_BYTES = HeldVersion.copies, 100_000"
    )
    try:
        engine.start_from_memory(weights=weights.handle)
    finally:
        engine.each("HeldVersion.tensors, reading._BATCH_BYTES = saved")
    assert engine.parameters() == wanted and all(engine.each("worker.pulled_bytes"))


@pytest.mark.parametrize("how", ["fsdp", "stages", "ddp"])
def test_a_trainer_of_two_ranks(make_engine, pool, weights, tmp_path, how):
    engine = make_engine("qwen3_moe")
    versions = engine.each(
        "trainers.publish_on_ranks(handle, rendezvous, rank, 'qwen3_moe', 1, how)",
        handle=weights.handle,
        rendezvous=tmp_path / "trainers",
        how=how,
    )
    assert versions == [[1, 2], [None, None] if how == "ddp" else [1, 2]]
    wanted = engine.as_vllm_loads(1)
    engine.start(engine.folder(0))
    connect(weights, engine).send_weights()
    assert engine.parameters() == wanted


def serve_one_client(listener, engine):
    with listener.accept() as connection:
        try:
            while True:
                method, arguments = connection.recv()
                connection.send(getattr(engine, method)(*arguments))
        except EOFError:
            return


@pytest.mark.parametrize(
    "fatal", ["publish", "start_weight_update", "update_weights", "finish_weight_update"]
)
def test_a_killed_trainer_leaves_a_whole_version_and_the_next_goes_on(make_engine, weights, tmp_path, fatal):
    engine = make_engine("qwen3_moe")
    wanted = {seed: engine.as_vllm_loads(seed) for seed in (3, 1, 0)}
    connect(weights, engine, ModuleSource(new_model("qwen3_moe", 1))).send_weights()
    trainer = Remote(None)
    with Listener(family="AF_UNIX") as listener:
        server = threading.Thread(target=serve_one_client, args=(listener, engine), daemon=True)
        server.start()
        trainer.start(
            "import trainers; trainers.send_and_die(handle, socket, 'qwen3_moe', 2, fatal)",
            handle=weights.handle,
            socket=listener.address,
            fatal=fatal,
        )
        try:
            assert trainer.process.wait(200) == -signal.SIGKILL
        finally:
            trainer.kill()
        server.join()
    assert weights.version == (1 if fatal == "publish" else 2)
    assert engine.parameters() == wanted[1] and engine.weight_version == "1"

    version = connect(weights, engine, ModuleSource(new_model("qwen3_moe", 3))).send_weights()
    assert engine.parameters() == wanted[3] and engine.weight_version == str(version)
    assert not any(engine.each("worker.call('has_incomplete_weight_update')"))


def test_the_workers_load_the_version_that_they_chose_whatever_comes_after(make_engine, weights):
    engine = make_engine()
    wanted = {seed: engine.as_vllm_loads(seed) for seed in (2, 0)}
    weights.publish(new_model("llama", 1))
    weights.keep("earlier")
    weights.publish(new_model("llama", 2))
    engine.init_weight_transfer_engine({"weights": weights.handle})
    engine.start_weight_update()
    engine.update_weights([{"version": "earlier"}, {}])  # as if version 2 came between the workers' looks
    for seed in (3, 4, 5):
        weights.publish(new_model("llama", seed))
    engine.finish_weight_update()
    assert engine.parameters() == wanted[2]
    weights.publish(new_model("llama", 6))
    with pytest.raises(rlshm.NotFound):  # The workers have let go of it.
        weights.view(version=2)


def test_a_kept_version_is_sent_and_started_from(make_engine, weights):
    engine = make_engine()
    wanted = {seed: engine.as_vllm_loads(seed) for seed in (1, 2)}
    weights.publish(new_model("llama", 1))
    weights.keep("reference")
    weights.publish(new_model("llama", 2))
    assert connect(weights, engine).send_weights("reference") == 1
    assert engine.parameters() == wanted[1]
    engine.start_from_memory(weights="test/policy", version="reference")
    assert engine.parameters() == wanted[1]


def test_reload_weights_takes_the_newest_version(make_engine, weights):
    engine = make_engine("mixtral")
    wanted = engine.as_vllm_loads(2)
    weights.publish(new_model("mixtral", 1))
    engine.start_from_memory(weights="test/policy")
    weights.publish(new_model("mixtral", 2))
    engine.each("worker.reload()")
    assert engine.parameters() == wanted


def test_an_update_outlasts_the_supervisor(make_engine, weights, service):
    engine = make_engine()
    wanted = {seed: engine.as_vllm_loads(seed) for seed in (1, 0)}
    weights.publish(new_model("llama", 1))
    engine.start_weight_update()
    engine.update_weights({"weights": weights.handle})
    service.crash()
    engine.finish_weight_update()
    assert engine.parameters() == wanted[1]


def state_without(name):
    return {key: value for key, value in new_model("mixtral", 1).state_dict().items() if name not in key}


@pytest.mark.parametrize(
    ("make_state", "message"),
    [
        (lambda: state_without("layers.1.mlp.experts.down_proj"), r"no model.layers.1.*experts.0.w2.weight"),
        (lambda: state_without("lm_head"), "no lm_head.weight"),
        (lambda: new_model("mixtral", 1, intermediate_size=256), r"has the shape \[4, 512, 128\]"),
        (lambda: {f"base_model.model.{k}": v for k, v in state_without("?").items()}, "merge=True"),
        (lambda: {"model": state_without("?")}, "not a flat dict"),
    ],
)
def test_a_version_that_does_not_fit_changes_nothing(make_engine, weights, make_state, message):
    engine = make_engine("mixtral")
    wanted = {seed: engine.as_vllm_loads(seed) for seed in (2, 0)}
    trainer = connect(weights, engine)
    weights.publish(make_state())
    with pytest.raises(rlshm.SchemaError, match=message):
        trainer.send_weights()
    assert engine.parameters() == wanted[0]
    weights.publish(new_model("mixtral", 2))
    trainer.send_weights()
    assert engine.parameters() == wanted[2]


def test_a_name_that_vllm_refuses_changes_nothing(make_engine, weights):
    engine = make_engine("mixtral")
    wanted = {seed: engine.as_vllm_loads(seed) for seed in (2, 0)}
    trainer = connect(weights, engine)
    weights.publish(state_without("?") | {"value_head.weight": torch.ones(1, 128)})
    with pytest.raises(Exception, match="value_head"):
        trainer.send_weights()
    assert engine.parameters() == wanted[0]
    weights.publish(new_model("mixtral", 2))
    trainer.send_weights()
    assert engine.parameters() == wanted[2]


def test_an_update_that_fails_on_one_worker_fails_on_all(make_engine, weights):
    engine = make_engine()
    before = engine.as_vllm_loads(0)
    weights.publish(new_model("llama", 1))
    engine.start_weight_update()
    with pytest.raises(rlshm.Error, match="another worker failed: NotFound"):
        engine.update_weights([{"weights": weights.handle, "version": version} for version in (1, "absent")])
    with pytest.raises(RuntimeError, match="without a matching start"):
        engine.finish_weight_update()
    assert engine.parameters() == before


def test_a_first_start_can_fall_back_to_the_disk(make_engine, job):
    engine = make_engine()
    wanted = {seed: engine.as_vllm_loads(seed) for seed in (1, 0)}

    def parameters_after_start(location):
        options = {"weights": location, "fallback": "auto"}
        engine.start(engine.folder(0), load_format="rlshm", model_loader_extra_config=options)
        return engine.parameters()

    assert parameters_after_start("absent/policy") == parameters_after_start("test/policy") == wanted[0]
    weights = job.weights("policy")
    assert parameters_after_start(weights.handle) == wanted[0]
    weights.publish(new_model("llama", 1))
    assert parameters_after_start("test/policy") == wanted[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, rlshm.SchemaError, "needs --model-loader-extra-config"),
        ({"weights": "test/policy", "verson": 1}, rlshm.SchemaError, "verson"),
        ({"weights": "policy"}, rlshm.SchemaError, "JOB/NAME"),
        ({"weights": "test/policy", "timeout": 0.1}, rlshm.Timeout, "policy"),
    ],
)
def test_a_loader_says_what_is_wrong(make_engine, weights, options, error, message):
    with pytest.raises(error, match=message):
        make_engine().start_from_memory(**options)


def test_a_trainer_says_what_is_wrong(make_engine, weights):
    engine = make_engine()
    engine.start(engine.folder(0))
    with pytest.raises(rlshm.SchemaError, match=r"job.weights\(\)"):
        connect(weights.handle, engine)
    engine.start_weight_update()
    with pytest.raises(rlshm.SchemaError, match="no weights are chosen"):
        engine.update_weights({})
    with pytest.raises(rlshm.NotFound, match="no version yet"):
        connect(weights, engine).send_weights()
    with pytest.raises(rlshm.SchemaError, match="no source"):
        connect(weights, engine).publish()
