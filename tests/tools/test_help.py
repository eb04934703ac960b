"""--help, the manual page, completion, reprs and docstrings."""

import inspect
import os
import re
import subprocess

import numpy as np
import pytest
from processes import COMMAND, command
from rows import model, rows

import rlshm

WITH_COMMAND = {"PATH": f"{COMMAND.parent}:{os.environ['PATH']}", "LANG": "C.UTF-8"}


def test_each_command_has_help_with_examples_that_work(boot, state, tmp_path):
    boot()
    with rlshm.attach("run-7") as job:
        job.table("replay", capacity=5).extend(rows(1, 0, 5))
        job.weights("policy").publish(model(1))
        job.put(
            "huggingface/policy", {"config.json": np.frombuffer(b"{}", np.uint8)}
        )  # as an import leaves it
    names = re.findall(r"^  (\w+) ", command("--help").stdout, re.MULTILINE)
    assert {"serve", "top", "ls", "rm", "metrics", "doctor"} <= set(names)
    manual = subprocess.run(
        "rlshm manual | groff -man -ww -Tascii -P-cbou -rLL=200n",
        shell=True,
        env=WITH_COMMAND,
        capture_output=True,
        text=True,
    )
    assert manual.stderr == ""
    for name in sorted(names, key=lambda each: each == "rm"):
        text = command(name, "--help").stdout
        examples = re.findall(r"^  ([^#\s].*)", text.partition("Examples:")[2], re.MULTILINE)
        assert text.startswith(f"usage: rlshm {name}") and examples and text == command("help", name).stdout
        assert all(each in manual.stdout for each in examples + re.findall(r"^  (--\S+)", text, re.MULTILINE))
        for example in examples * (name not in ("serve", "manual")):
            subprocess.run(
                ["bash", "-c", example.replace("5s", "0.1s")],
                env=os.environ | WITH_COMMAND,
                cwd=tmp_path,
                check=True,
                stdout=subprocess.DEVNULL,
            )


@pytest.fixture
def resources(boot):
    boot()
    job = rlshm.attach("run 7")
    job.table("replay", capacity=5), job.weights("$(touch x)"), job.checkpoint("step-1")


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["re"], ["restore"]),
        (["rm", ""], ["run 7"]),
        (["rm", "--force", "run 7", "replay", ""], ["replay", "$(touch x)"]),
        (["rm", "run 7", "--keys", ""], []),
        (["restore", "run 7", "s"], ["step-1"]),
        (["export", "--format", "t"], ["tensordict", "torchrl"]),
        (["top", "--i"], ["--interval"]),
        (["ls", "--socket", "absent", ""], []),
    ],
)
def test_what_is_offered(resources, words, offered):
    assert command("complete", "--", *words).stdout.splitlines() == offered


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("a", "a b"),
        ('"a ', "a b"),
        ("a\\ ", "a b"),
        ("'q", "q\"uo'te'"),
        ('"q', 'q"u\\o`te!x $HOME"'),
        ("\\$", "$(touch x)"),
        ('"\\$', "$(touch x)"),
        ("a:", "a:b c"),
        ("a=", "a=b"),
        ("a@", "a@b"),
        ("学", "学习 1"),
    ],
)
def test_bash_completes_a_name_and_never_runs_it(service, tmp_path, typed, name):
    rlshm.attach("run:7").weights(name)
    terminal, its_end = os.openpty()
    environment = os.environ | WITH_COMMAND | {"LC_ALL": "C.UTF-8", "INPUTRC": os.devnull, "HISTFILE": ""}
    keys = f"""eval "$(rlshm completion bash)"; rlshm() {{ printf '%s\\n' "$@"; exit; }}
rlshm rm run:7 {typed}\t\n"""
    with open(terminal, "wb", buffering=0) as keyboard, open(its_end) as stdin:
        keyboard.write(keys.encode())
        found = subprocess.check_output(
            ["bash", "--norc", "-i"],
            stdin=stdin,
            stderr=stdin,
            env=environment,
            cwd=tmp_path,
            start_new_session=True,
            timeout=30,
        )
    assert found.decode().splitlines() == ["rm", "run:7", name] and not (tmp_path / "x").exists()


def test_a_repr_tells_the_state_and_never_raises(start_service):
    service, job = start_service(), rlshm.attach("test")
    table, weights, queue = job.table("replay", 1000, alpha=0.5), job.weights("policy"), job.queue("rollouts")
    table.extend(rows(1, 0, 5)), weights.publish(model(1)), queue.put(1)
    assert repr(table) == f"<rlshm.Table {table.handle!r}: 5 of 1,000 rows, alpha=0.5>"
    assert repr(rlshm.open(weights.handle, read_only=True)).endswith(": version 1, read-only>")
    assert "1 groups ready" in repr(queue) and "'replay', 'policy'" in repr(job)
    assert repr(job.shared("s", like={"a": np.zeros(1)}, count=2)[1]).endswith("a stack of 2>[1]")
    job.remove("policy"), table.close()
    assert repr(weights).endswith("NotFound>") and repr(table).endswith("closed>")
    service.stop()
    assert repr(queue).endswith("SupervisorGone>")


def test_a_pending_checkpoint_says_how_far_it_is(boot):
    boot()
    pending = rlshm.attach("test").checkpoint("first", wait=False)
    assert re.search("being written|saved as", repr(pending)) and pending.result() == "first"
    assert repr(pending) == "<rlshm.PendingCheckpoint: saved as 'first'>"


def test_every_public_name_has_a_docstring():
    public = {name: getattr(rlshm, name) for name in rlshm.__all__}
    for name, kind in list(public.items()):
        own = vars(kind) if inspect.isclass(kind) else {}
        public |= {
            f"{name}.{key}": getattr(kind, key)
            for key, value in own.items()
            if key[0] != "_" and (callable(value) or isinstance(value, property))
        }
    assert len(public) > 80 and [name for name, value in public.items() if not inspect.getdoc(value)] == []
