"""top, ls, rm and metrics."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time
import unicodedata

import pytest
from processes import COMMAND, command, eventually
from prometheus_client.parser import text_string_to_metric_families
from rows import blob, model, row, rows

import rlshm

ODD_NAMES = [
    "..",
    ".",
    "-rf",
    '"',
    "a\\",
    "\\n",
    "%s%n",
    "$(touch x)",
    "{a}=,",
    "'",
    "学习",
    "تعلم",
    "e\u0301",
    "🙂",
    "x" * 200,
]


def shown(*arguments):
    result = command(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def samples():
    found = [
        sample for family in text_string_to_metric_families(shown("metrics")) for sample in family.samples
    ]
    by_labels = {(each.name.removeprefix("rlshm_"), *each.labels.values()): each.value for each in found}
    assert len(by_labels) == len(found), "Prometheus refuses a series that comes twice"
    return by_labels


@pytest.fixture
def job(boot):
    boot()
    made = rlshm.attach("test")
    made.table("replay", capacity=10).extend(rows(1, 0, 4))
    made.weights("policy").publish(model(1))
    made.queue("rollouts").put(1)
    made.put("key", 1)
    return made


def test_top_shows_rates_lag_depth_and_the_checkpoints_age(job, remote):
    weights, reader = job.weights("policy"), remote(weights=job.weights("policy"))
    reader.run("weights.pull(model(0))")
    weights.publish(model(2)), weights.publish(model(3))
    assert "last checkpoint: never" in shown("top", "--interval", "0.05")
    job.checkpoint()
    remote(table=job.table("replay"), read_only=rlshm.open(f"{job.handle}/replay", read_only=True)).start(
        "while True: table.extend(rows(1, 0, 5)); read_only.sample(20); time.sleep(0.001)"
    )
    eventually(lambda: job.table("replay").rows_written > 10)
    first, second = map(
        json.loads, shown("top", "test", "--json", "--count=2", "--interval=0.5").splitlines()
    )
    before, after = (look["jobs"][0]["things"][0] for look in (first, second))
    written = after["rows_written"] - before["rows_written"]
    assert 0 < after["in_per_second"] <= written / 0.5
    assert after["out_per_second"] / after["in_per_second"] == pytest.approx(4, abs=21 / written)
    text = shown("top", "--interval", "0.1")
    for words in (
        r"\[#{10}\] 100%",
        f"{reader.pid}: 2",
        "1 ready",
        "clients: 4",
        r"checkpoint: \d+ s ago",
        "hugetlb",
    ):
        assert re.search(words, text), text
    assert "\x1b" not in text


@pytest.mark.parametrize("how", ["q", "Ctrl-C"])
def test_top_on_a_terminal_outlives_the_supervisor_and_leaves_the_terminal_as_it_was(start_service, how):
    service, (screen, terminal) = start_service(), pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 8, 80, 0, 0))
    usual = termios.tcgetattr(terminal)
    top = subprocess.Popen([COMMAND, "top", "--interval", "0.05"], stdin=terminal, stdout=terminal)

    def await_text(text, seen=b""):
        while text not in seen:
            assert select.select([screen], [], [], 10)[0]
            seen += os.read(screen, 4096)

    await_text(b"no jobs")
    service.stop()
    await_text(b"no supervisor")
    start_service()
    for number in range(9):
        rlshm.attach("test").weights(str(number))
    await_text(b"there is more below")
    os.write(screen, b"q") if how == "q" else top.send_signal(signal.SIGINT)
    await_text(b"\x1b[?1049l")
    assert top.wait(10) == 0 and termios.tcgetattr(terminal) == usual
    os.close(screen), os.close(terminal)


def test_ls(job):
    assert (
        re.search(r"test .* 1  never", shown("ls")) and json.loads(shown("ls", "--json"))[0]["clients"] == 1
    )
    assert [line.split()[:2] for line in shown("ls", "test").splitlines()] == [
        ["table", "replay"],
        ["weights", "policy"],
        ["queue", "rollouts"],
        ["store", "objects"],
    ]
    assert json.loads(shown("ls", "test", "--json")) == job.status()["things"]
    assert (shown("ls", "test", "--keys"), shown("ls", "test", "x", "--keys")) == ("key\n", "")
    assert 'no job "tset"' in command("ls", "tset").stderr and rlshm.jobs() == ["test"]


def test_rm_removes_nothing_unless_all_is_in_order(job):
    for arguments, words in [
        (["test"], "usage"),
        (["test", "replay"], "is in use, with 1 attached"),
        (["test", "--all"], "is in use"),
        (["test", "replay", "polcy", "--force"], 'nothing named "polcy"'),
        (["test", "key", "other", "--keys"], 'no key "other"'),
        (["test", "objects"], "is the job's store"),
        (["tset", "--all"], 'no job "tset"'),
    ]:
        result = command("rm", *arguments)
        assert result.returncode != 0 and words in result.stderr
    assert len(job.status()["things"]) == 4 and "key" in job
    shown("rm", "test", "replay", "policy", "--force"), shown("rm", "test", "key", "--keys")
    assert [resource["name"] for resource in job.status()["things"]] == ["rollouts", "objects"]
    assert job.keys() == []


def test_a_job_that_is_only_on_disk_is_listed_and_removed_but_for_its_named_checkpoints(boot):
    service = boot()
    rlshm.attach("test").table("replay", capacity=10).append(row(1, 0))
    shown("checkpoint", "test", "kept")
    service.stop(), boot()
    assert "on disk until" in shown("ls") and samples()["unloaded_jobs",] == 1
    assert all("on disk until" in command(name, "test").stderr for name in ("ls", "top"))
    assert 0 < time.time() - rlshm.attach("test", read_only=True).status()["checkpoint_time"] < 100
    assert "named checkpoints that stay: 1." in shown("rm", "test", "--all")
    assert rlshm.jobs() == [] and "kept" in shown("checkpoint", "test", "--list")
    assert all("destroyed" in text for text in (shown("ls"), shown("status"), command("ls", "test").stderr))
    shown("checkpoint", "test", "kept", "--delete")
    assert json.loads(shown("ls", "--json")) == []


def test_checkpoints_are_listed_in_columns(job):
    job.checkpoint("学习"), job.checkpoint("abcde")
    wide, plain = shown("checkpoint", "test", "--list").splitlines()[-2:]
    assert wide.index(":") + 2 == plain.index(":")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ls", "--x\033[2J"], r'"--x\x1b[2J" is not an option'),
        (["ls", "-\033x"], r"-\x1b is not an option"),
        (["ls", "--json=1"], '"--json=1" is not an option'),
        (["ls", "--socket"], "--socket needs a value"),
        (["top", "--count", "0"], "at least 1"),
        (["top", "--interval", "100ms"], "like 0.5s"),
        (["top", "--interval", "never"], "up to a day"),
    ],
)
def test_a_wrong_command_line_is_explained_in_plain_text(arguments, words):
    result = command(*arguments)
    assert result.returncode == 2 and words in result.stderr and "\033" not in result.stderr


def test_metrics(job):
    job.table("replay").sample(7)
    job.checkpoint()
    found = samples()
    assert found["table_sampled_rows_total", "test", "table", "replay"] == 7
    assert found["queue_groups", "test", "queue", "rollouts", "ready"] == 1
    assert (
        found["backing_bytes", "memory"] == found["job_memory_bytes", "test"] == job.status()["memory_bytes"]
    )
    assert abs(found["job_checkpoint_timestamp_seconds", "test"] - time.time()) < 100
    assert found["job_checkpoint_failing", "test"] == 0
    assert sum(len(family["samples"]) for family in json.loads(shown("metrics", "--json"))) == len(found)


@pytest.mark.parametrize(
    ("kind", "point", "code"),
    [
        ("table", "table.filled", "job.table('replay').append(row(1, 9))"),
        ("weights", "weights.filled", "job.weights('policy').publish(model(2))"),
        ("weights", "weights.pinned", "job.weights('policy').view()"),
        ("store", "object.written", "job.put('large', value)"),
        ("queue", "object.written", "job.queue('rollouts').put(value)"),
        ("queue", "lease.taken", "job.queue('rollouts').take()"),
        ("shared tree", "weights.filled", "job.shared('tree', like=model(1))"),
        ("group", "group.arrived", "job.group('ranks', 0, 2).barrier()"),
    ],
)
def test_each_repair_after_a_death_is_counted(job, remote, kind, point, code):
    remote(faults=True, job=job, value=blob(1, 50_000)).die_at(point, code)
    assert {key[1]: value for key, value in samples().items() if key[0] == "repairs_total" and value} == {
        kind: 1
    }
    assert "repairs: 1\n" in shown("top", "--interval", "0.05")


def test_odd_names_stay_text_in_files_columns_json_and_metrics(boot, state, tmp_path):
    service = boot(cwd=tmp_path)
    for name in ODD_NAMES:
        with rlshm.attach(name) as job:
            job.table(name, capacity=3000, memory="144K").extend(rows(1, 0, 3000))
            job.queue(f"../{name}"[:200], durable=True).put(1, group=name)
            job.checkpoint(f"{name}/.."[:200])
    service.stop(), boot(cwd=tmp_path)
    for name in ODD_NAMES:
        assert rlshm.attach(name).checkpoints()[0] == f"{name}/.."[:200]
        assert name in shown("ls", "--", name) and f"job {name}:" in shown(
            "top", "--interval=0.05", "--", name
        )
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    assert all(re.fullmatch(r"[a-z0-9-]+(\.chunk)?", path.name) for path in state.rglob("*"))
    found = samples()
    assert [found["table_rows", name, "table", name] for name in ODD_NAMES] == [3000] * len(ODD_NAMES)
    assert [each["name"] for each in json.loads(shown("ls", "--json"))] == ODD_NAMES

    def width(text):
        return sum(
            0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) == "W") for c in text
        )

    assert len({width(line.rpartition("iB")[0]) for line in shown("ls").splitlines()[1:-1]}) == 1


def test_a_key_may_be_anything_and_is_never_printed_raw(job):
    keys = ["a\nb", "\x1b[2J", "\u202eabc", "tab\t"]
    for key in [*keys, "\udcff"]:
        job.put(key, 1)
    listed = shown("ls", "test", "--keys").splitlines()
    assert len(listed) == 6 and all(line.isprintable() for line in listed)
    assert set(json.loads(shown("ls", "test", "--keys", "--json"))) == {*keys, "key", "\\xff"}
    assert command("rm", "test", "\x1b[2J!", "--keys").stderr[:-1].isprintable()
    shown("rm", "test", *keys, "--keys")
    assert job.keys() == ["key", "\udcff"]
