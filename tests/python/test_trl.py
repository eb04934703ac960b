"""TRL's own GRPOTrainer with rlshm.trl, on a tiny random model."""

import functools
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from processes import eventually

import rlshm
import rlshm.trl

pytestmark = pytest.mark.unsanitized

WORDS = ["<pad>", "<end>", "user", "assistant", *"abcdefghijkl"]
END, STEPS = 1, 6


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": END}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), tie_word_embeddings=True, **sizes, **tokens)
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for each in messages %}{{ each.role }} {{ each.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", chat_template=template
    )


def low_tokens(completion_ids, **_):
    return [-sum(ids) / len(ids) for ids in completion_ids]


def make_trainer(folder, rollouts, reward=low_tokens, chat=False, lora=False, **options):
    texts = [" ".join(WORDS[4 + n : 5 + n + n % 3]) for n in range(8)]
    prompts = [[{"role": "user", "content": text}] for text in texts] if chat else texts
    data = datasets.Dataset.from_dict({"prompt": prompts})
    defaults = {
        "max_steps": STEPS,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 5,
        "temperature": 0.8,
    }
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    return trl.GRPOTrainer(
        tiny_model(),
        reward,
        trl.GRPOConfig(str(folder), **defaults | quiet | options),
        train_dataset=data,
        eval_dataset=data.select(range(2)),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]) if lora else None,
        rollout_func=rollouts,
    )


@pytest.fixture(autouse=True)
def one_thread():
    """The results are compared bit for bit, between processes."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def spawn():
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["trl.trainer.grpo_trainer", "transformers.models.llama.modeling_llama"])

    def start(function, *arguments):
        started.append(context.Process(target=function, args=arguments))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


@contextmanager
def serving(job, model=None, generate=rlshm.trl.generate, **options):
    """Runs a generator in a thread, and gives the list of the requests that it has served."""
    requests = []

    def noting(model, request):
        requests.append(request)
        return generate(model, request)

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(rlshm.trl.serve, job, model, generate=noting, device="cpu", **options)
        try:
            yield requests
        finally:
            while not served.done():
                rlshm.trl.RolloutFunc(job, name=options.get("name", "trl")).close()
                threading.Event().wait(0.01)
        assert served.result() == len(requests)


def logged(trainer, key):
    return [each[key] for each in trainer.state.log_history if key in each]


def note(path, value):
    with path.open("a") as file:
        file.write(json.dumps(value) + "\n")


def notes(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def is_first_time(folder, event):
    try:
        (folder / f"event-{event}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(folder, event):
    if is_first_time(folder, event):
        os.kill(os.getpid(), signal.SIGKILL)


def generate_with_evidence(model, request):
    """Adds columns from which a reward function can tell what made each completion."""
    columns = rlshm.trl.generate(model, request)
    return columns | {"asked": request.prompts, "ids": request.prompt_ids, "sampled": columns["logprobs"]}


def check_on_policy(trainer, prompts, completion_ids, asked, ids, sampled, **_):
    assert asked == prompts
    for prompt, completion, logprobs in zip(ids, completion_ids, sampled, strict=True):
        assert END not in completion[:-1] and (completion[-1] == END or len(completion) == 5)
        with torch.no_grad():
            logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        expected = (logits / 0.8).log_softmax(-1)[range(len(completion)), completion]
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=0)


def generator_process(job, folder, kills):
    torch.set_num_threads(1)
    acknowledge = rlshm.Lease.acknowledge

    def generate(model, request):
        if kills and request.step == 0:
            die_once(folder, "generator-at-work")
        if kills and request.step == 2 and request.training and is_first_time(folder, "supervisor"):
            os.kill(rlshm.status(kills)["pid"], signal.SIGKILL)
        if kills and request.step == 4 and request.training and is_first_time(folder, "trainer-waiting"):
            os.kill(int((folder / "trainer-pid").read_text()), signal.SIGKILL)
        columns = generate_with_evidence(model, request)
        note(folder / "generated", [request.step, request.training, columns["completion_ids"]])
        return columns

    def die_or_acknowledge(lease):
        die_once(folder, "generator-has-stored")
        acknowledge(lease)

    if kills:
        rlshm.Lease.acknowledge = die_or_acknowledge
    rlshm.trl.serve(job, generate=generate, device="cpu")


def trainer_process(job, folder, options, kills=None, rank=None):
    torch.set_num_threads(1)
    (folder / "trainer-pid").write_text(str(os.getpid()))
    if rank is not None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        torch.distributed.init_process_group(
            "gloo", f"file://{options.pop('store')}", rank=rank, world_size=2
        )

    def reward(**columns):
        check_on_policy(trainer, **columns)
        if kills and trainer.state.global_step == 0:
            die_once(folder, "trainer-before-any-checkpoint")
        return low_tokens(**columns)

    class Saving(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if kills and state.global_step == 2:  # The completions that it includes are not deleted yet.
                die_once(folder, "trainer-has-saved")

    def die_or_save(*arguments):
        if kills and trainer.state.global_step == 4:
            die_once(folder, "trainer-saving")
        save(*arguments)

    with rlshm.trl.RolloutFunc(job, request_size=3) as rollouts:
        trainer = make_trainer(folder, rollouts, reward, **options)
        trainer.add_callback(Saving())
        save, trainer._save_optimizer_and_scheduler = trainer._save_optimizer_and_scheduler, die_or_save
        trainer.train(resume_from_checkpoint=rlshm.trl.last_checkpoint(folder))
    torch.save(trainer.model.state_dict(), folder / f"final-{rank or 0}")


def run_to_the_end(spawn, roles):
    """Starts each process again whenever it is killed, and returns how often that was."""
    running, deaths = [spawn(*role) for role in roles], 0

    def have_finished():
        nonlocal deaths
        for index, process in enumerate(running):
            assert process.exitcode in (None, 0, -signal.SIGKILL)
            if process.exitcode == -signal.SIGKILL:
                running[index], deaths = spawn(*roles[index]), deaths + 1
        return all(process.exitcode == 0 for process in running)

    eventually(have_finished, 100)
    return deaths


def assert_same_model(one, other):
    torch.testing.assert_close(torch.load(one), torch.load(other), atol=0, rtol=0)


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "steps_per_generation": 1, **EVALUATING},
        {"steps_per_generation": 2, "chat": True},
        {"num_iterations": 2, "lora": True, "beta": 0.1},
    ],
    ids=["accumulation-and-evaluation", "chat-and-batches-of-two-steps", "iterations-and-lora"],
)
def test_kills_change_neither_what_is_generated_nor_the_final_model(start_service, spawn, tmp_path, options):
    service, results = start_service("--memory", "1G"), {}
    for name, kills in {"calm": None, "killed": service.socket}.items():
        job, folder = rlshm.attach(name), tmp_path / name
        folder.mkdir()
        roles = [(generator_process, job, folder, kills), (trainer_process, job, folder, options, kills)]
        results[name] = run_to_the_end(spawn, roles)
        assert {key.split("/")[2] for key in job.keys("trl/")} <= {str(STEPS)}
    assert results == {"calm": 0, "killed": 6} and service.status()["restarts"] == 1
    assert sorted(notes(tmp_path / "killed/generated")) == sorted(notes(tmp_path / "calm/generated"))
    assert_same_model(tmp_path / "killed/final-0", tmp_path / "calm/final-0")


def test_two_trainer_processes_and_two_generators(job, spawn, tmp_path):
    """Each rank has six rows, so the middle rollout group is split between them."""
    options = {"per_device_train_batch_size": 6, "max_steps": 3}
    generators = [spawn(generator_process, job, tmp_path, None) for _ in range(2)]
    eventually(lambda: len(job.status()["clients"]) == 3, 60)

    def start(store, kills):
        given = options | {"store": tmp_path / store}
        return [spawn(trainer_process, job, tmp_path, given, kills, rank) for rank in range(2)]

    ranks = start("first", True)
    eventually(lambda: any(rank.exitcode == -signal.SIGKILL for rank in ranks), 60)
    for rank in ranks:
        rank.kill()
    for process in [*start("second", False), *generators]:
        process.join(60)
        assert process.exitcode == 0
    assert sorted(step for step, _, _ in notes(tmp_path / "generated")) == [0] * 4 + [1] * 4 + [2] * 4
    assert_same_model(tmp_path / "final-0", tmp_path / "final-1")


@pytest.mark.parametrize(
    ("change", "reused", "warning"),
    [
        ({}, [1, 1, 1], None),
        ({"learning_rate": 1.01e-2}, [1, 1, 1], None),
        ({"learning_rate": 1e-1}, [1, 0, 0], "step 1 are from other weights"),
        ({"temperature": 0.5}, [0, 0, 0], "step 0 are for other prompts, sampling settings or seed"),
    ],
)
def test_stored_completions_are_used_only_while_on_policy(job, tmp_path, caplog, change, reused, warning):
    options = {"max_steps": 3, "save_strategy": "no"}
    with serving(job) as requests, caplog.at_level(logging.WARNING, "rlshm"):
        make_trainer(tmp_path, rlshm.trl.RolloutFunc(job), **options).train()
        (again := make_trainer(tmp_path, rlshm.trl.RolloutFunc(job), **options | change)).train()
    assert logged(again, "rlshm/reused") == reused and len(requests) == 6 - sum(reused)
    assert warning in caplog.text if warning else "stored" not in caplog.text


def test_completions_outlive_a_stop_of_the_supervisor(boot, tmp_path):
    def failing(trainer_state, **columns):
        assert trainer_state.global_step < 3
        return low_tokens(**columns)

    service, folder = boot(), tmp_path / "checkpoints"
    with serving("test"), pytest.raises(AssertionError):
        make_trainer(folder, rlshm.trl.RolloutFunc("test"), failing).train()
    service.stop()
    boot()
    with serving("test") as requests:
        trainer = make_trainer(folder, rlshm.trl.RolloutFunc("test"))
        trainer.train(resume_from_checkpoint=rlshm.trl.last_checkpoint(folder))
    assert [request.step for request in requests] == [4, 5]


def test_a_run_that_ended_inside_a_generation_batch_goes_on_with_new_completions(job, tmp_path):
    with serving(job) as requests:
        for steps in (3, 4):
            trainer = make_trainer(
                tmp_path, rlshm.trl.RolloutFunc(job), max_steps=steps, steps_per_generation=2
            )
            trainer.train(resume_from_checkpoint=rlshm.trl.last_checkpoint(tmp_path))
    assert [request.step for request in requests] == [0, 2, 3]


def test_a_restarted_trainer_does_not_repeat_a_request_that_is_being_served(job, tmp_path):
    may_finish = threading.Event()

    def slow(model, request):
        may_finish.wait(60)
        return rlshm.trl.generate(model, request)

    with serving(job, generate=slow) as requests:
        try:
            for _ in range(2):
                with pytest.raises(rlshm.Timeout, match=r"in 0.2 s.*python -m rlshm.trl test`"):
                    make_trainer(tmp_path, rlshm.trl.RolloutFunc(job, timeout=0.2)).train()
            assert job.queue("trl.requests").stats()["puts"] == job.weights("trl.policy").version == 1
            # The generator's thread shares the random state from which a model is made.
            last = make_trainer(tmp_path, rlshm.trl.RolloutFunc(job), max_steps=1)
        finally:
            may_finish.set()
        last.train()
    assert len(requests) == 1


def test_a_request_for_an_abandoned_version_is_dropped(job, tmp_path):
    with pytest.raises(rlshm.Timeout):
        make_trainer(tmp_path, rlshm.trl.RolloutFunc(job, timeout=0.01), temperature=0.5).train()
    trainer = make_trainer(tmp_path, rlshm.trl.RolloutFunc(job, timeout=0.01), max_steps=1)
    with pytest.raises(rlshm.Timeout):
        trainer.train()
    with serving(job) as requests:
        eventually(lambda: job.queue("trl.requests").stats()["acknowledged"] == 2)
    assert [request.settings["temperature"] for request in requests] == [0.8]


def test_an_evaluation_gets_weights_that_changed_within_a_step(job, tmp_path):
    def reward(**columns):
        check_on_policy(trainer, **columns)
        return low_tokens(**columns)

    trainer = make_trainer(tmp_path, rlshm.trl.RolloutFunc(job), reward)
    with serving(job, tiny_model(), generate_with_evidence) as requests:
        trainer.evaluate()
        trainer.model.lm_head.weight.data *= 20
        trainer.evaluate()
    assert [request.training for request in requests] == [False] * 4
    assert job.weights("trl.policy").version == 2


def test_any_engine_can_load_the_weights_and_add_columns(job, tmp_path):
    engine, seen = {}, []

    def load(engine, state):
        engine.update(version=state.version, dtype=str(state["lm_head.weight"].dtype))

    def generate(engine, request):
        ids = torch.tensor([[4 + index % 4, 5, END] for index in range(len(request.prompts))])
        extra = {"env_mask": [[1, 0, 1]] * len(ids)} if request.seed % 2 else {}
        return {"completion_ids": ids, "engine": [dict(engine)] * len(ids), **extra}

    def reward(engine, **columns):
        seen.extend(engine)
        return low_tokens(**columns)

    rollouts = rlshm.trl.RolloutFunc(job, dtype=torch.bfloat16, request_size=2, name="own")
    trainer = make_trainer(tmp_path, rollouts, reward, max_steps=2)
    with serving(job, engine, generate, load=load, name="own") as requests:
        trainer.train()
    assert seen == [{"version": version, "dtype": "torch.bfloat16"} for version in [1] * 8 + [2] * 8]
    masked = [sum(each.seed % 2 for each in requests if each.step == step) for step in range(2)]
    assert 0 < sum(masked) < 8 and logged(trainer, "completions/mean_length") == [3 - n / 4 for n in masked]


class OwnModel(transformers.LlamaForCausalLM):
    pass


def test_a_model_class_of_the_users_must_be_given_to_the_generator(job, tmp_path):
    trainer = make_trainer(tmp_path, rlshm.trl.RolloutFunc(job, timeout=0.01), max_steps=1)
    trainer.model.__class__ = OwnModel
    with pytest.raises(rlshm.Timeout):
        trainer.train()
    with pytest.raises(rlshm.SchemaError, match="OwnModel, which is not part of transformers"):
        rlshm.trl.serve(job, device="cpu")
    with serving(job, OwnModel(trainer.model.config)):
        eventually(lambda: job.keys("trl/completions/"))


def test_the_command_serves_until_the_trainer_closes(job, tmp_path):
    command = [sys.executable, "-m", "rlshm.trl", "test", "--device", "cpu"]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as generator:
        try:
            with rlshm.trl.RolloutFunc("test", dtype=torch.bfloat16, timeout=100) as rollouts:
                (trainer := make_trainer(tmp_path, rollouts, max_steps=30, save_strategy="no")).train()
            assert generator.wait(30) == 0
        finally:
            generator.kill()
    rewards = logged(trainer, "reward")
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 1


@pytest.mark.parametrize(
    ("columns", "text"),
    [
        ([[4]] * 8, 'a dict with "completion_ids"'),
        ({"completion_ids": [[4]] * 7}, "'completion_ids' must be a list with an entry for each of the 8"),
        ({"completion_ids": [[4]] * 7 + [[]]}, r"completion_ids\[7\] must be a list of one or more integers"),
        ({"completion_ids": ["text"] * 8}, r"completion_ids\[0\] must be a list"),
        ({"completion_ids": [[0.5]] * 8}, r"completion_ids\[0\] must be a list"),
        ({"completion_ids": [[4, 99]] * 8}, r"completion_ids\[0\] has a token outside the vocabulary of 16"),
        ({"completion_ids": [[4]] * 8, "logprobs": [[0, 0]] * 8}, r"logprobs\[0\] has 2 entries for 1"),
        ({"completion_ids": [[4]] * 8, "score": 3}, "'score' must be a list"),
    ],
)
def test_a_bad_result_is_refused_and_its_request_goes_to_another_generator(job, tmp_path, columns, text):
    with pytest.raises(rlshm.Timeout):
        make_trainer(tmp_path, rlshm.trl.RolloutFunc(job, timeout=0.01)).train()
    with pytest.raises(rlshm.SchemaError, match=text):
        rlshm.trl.serve(job, generate=lambda *_: columns, device="cpu")
    assert job.keys("trl/completions/") == [] and job.queue("trl.requests").stats()["ready"] == 1


def test_a_request_that_ends_three_generators_stops_the_trainer_and_is_not_lost(job, tmp_path):
    with pytest.raises(rlshm.Timeout):
        make_trainer(tmp_path, rlshm.trl.RolloutFunc(job, timeout=0.01)).train()
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            rlshm.trl.serve(job, generate=lambda *_: 1 / 0, device="cpu")
    trainer = make_trainer(tmp_path, rlshm.trl.RolloutFunc(job), max_steps=1)
    with pytest.raises(rlshm.Error, match=r"3 generators failed.*ZeroDivisionError: division by zero"):
        trainer.train()
    with serving(job) as requests:
        trainer.train()
    assert len(requests) == 1 and trainer.state.global_step == 1


def test_the_trainer_shows_the_exception_of_its_only_generator(job, tmp_path, caplog):
    trainer = make_trainer(tmp_path, rlshm.trl.RolloutFunc(job, timeout=2.2))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rlshm.trl.serve, job, generate=lambda *_: 1 / 0, device="cpu")
        with pytest.raises(rlshm.Timeout, match="a generator has raised ZeroDivisionError"):
            trainer.train()
    assert caplog.text.count("a generator has raised ZeroDivisionError") == 1


def test_a_second_trainer_of_the_same_name_is_noticed(job, tmp_path):
    trainer = make_trainer(tmp_path, rlshm.trl.RolloutFunc(job, timeout=30))
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(trainer.train)
        job.weights("trl.policy").wait(1)
        job.weights("trl.policy").publish(tiny_model())
        with pytest.raises(rlshm.Error, match="another trainer has published"):
            training.result()


def with_image(trainer):
    trainer._tokenize_prompts = lambda prompts: ([[4]] * len(prompts), [["image"]] * len(prompts))


@pytest.mark.parametrize(
    ("options", "change", "text"),
    [
        ({"num_iterations": 3}, None, "save_steps=2 .* a multiple of 3"),
        ({"steps_per_generation": 4}, None, "save_steps=2 .* a multiple of 4"),
        (
            {"num_iterations": 2, "save_strategy": "best", "metric_for_best_model": "loss", **EVALUATING},
            None,
            "eval_steps=1 .* a multiple of 2",
        ),
        ({"generation_kwargs": {"suppress_tokens": {4}}}, None, "generation_kwargs must be plain"),
        ({"generation_kwargs": {"stop_strings": ["a"]}}, None, "does not support stop_strings"),
        # These need a GPU or another package, so the trainer is only told that it has them.
        ({}, lambda trainer: setattr(trainer.args, "use_vllm", True), "does not support use_vllm=True"),
        ({}, lambda trainer: setattr(trainer, "is_fsdp_enabled", True), "does not support FSDP"),
        ({}, lambda trainer: setattr(trainer, "tools", [print]), "does not support tools="),
        ({}, lambda trainer: setattr(trainer.model, "hf_quantizer", 1), "does not support a quantized"),
        ({}, with_image, "does not support prompts with images"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(job, tmp_path, options, change, text):
    trainer = make_trainer(tmp_path, rollouts := rlshm.trl.RolloutFunc(job, timeout=1), **options)
    with pytest.raises(rlshm.SchemaError, match=text):
        if change:
            change(trainer)
            rollouts(["a"], trainer)
        else:
            trainer.train()
    assert job.weights("trl.policy").version == 0


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (functools.partial(rlshm.trl.RolloutFunc, None), "job is an rlshm.Job or a job's name"),
        (functools.partial(rlshm.trl.RolloutFunc, "test", name="a/b"), "name="),
        (functools.partial(rlshm.trl.RolloutFunc, "test", request_size=0), "request_size="),
        (functools.partial(rlshm.trl.RolloutFunc, "test", dtype=torch.int8), "dtype="),
        (functools.partial(rlshm.trl.RolloutFunc, "test", timeout=0), "timeout="),
        (functools.partial(rlshm.trl.serve, "test", "a-model-name"), "pass a torch module"),
        (functools.partial(rlshm.trl.serve, "test", torch.nn.Identity()), "needs a generate="),
        (functools.partial(rlshm.trl.serve, "test", generate=3), "generate= is a function"),
        (functools.partial(rlshm.trl.serve, "test", device="abacus"), "device='abacus'"),
    ],
)
def test_bad_arguments(job, call, text):
    with pytest.raises(rlshm.SchemaError, match=text):
        call()


def test_last_checkpoint_passes_over_those_that_are_half_written(tmp_path):
    assert rlshm.trl.last_checkpoint(tmp_path / "absent") is None
    for step, state in {9: "{}", 10: "{}", 11: '{"global_st', 12: None, "best": "{}"}.items():
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        if state:
            (folder / "trainer_state.json").write_text(state)
    assert Path(rlshm.trl.last_checkpoint(tmp_path)) == tmp_path / "checkpoint-10"
