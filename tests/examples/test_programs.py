"""The examples, run as a user runs them."""

import re
import sys

import pytest
from processes import BUILD, ROOT, output

import rlshm

pytestmark = [pytest.mark.unsanitized, pytest.mark.timeout(700)]


def test_cartpole_is_solved_though_each_kind_of_process_is_killed():
    text = output(sys.executable, ROOT / "examples" / "cartpole.py", "--chaos")
    assert re.findall(r"killed (\w+)", text) == ["generator", "trainer", "supervisor"]
    assert float(re.search(r"solved: mean return ([\d.]+)", text)[1]) >= 400


def test_linear():
    assert float(re.search(r"is (\S+),", output(sys.executable, ROOT / "examples/linear.py"))[1]) > 0.6


def test_collectors():
    text = output(sys.executable, ROOT / "examples" / "collectors.py")
    found = re.fullmatch(r"3 collectors took version 11; the buffer has (\d+) rows\n", text)
    # The ring skips the slots of a collector that was preempted in the middle of an episode.
    assert found and 10_000 - 2 * 128 <= int(found[1]) <= 10_000, text


def example(name, *arguments):
    return output(sys.executable, ROOT / "examples" / name, *arguments).splitlines()


def test_hindsight_learns_to_flip_bits():
    assert int(re.search(r"reached (\d+)%", example("hindsight.py")[0])[1]) >= 80


def test_the_world_model_learns_from_the_states_that_it_writes_back():
    assert float(example("world_model.py")[-1].split()[-1]) < 0.1


def test_weight_sync():
    assert example("weight_sync.py") == [
        "the generator had the learner's weights after each of 3 steps",
        "rows from two ranks came back as columns",
    ]


@pytest.mark.parametrize("place", ["memory", "file"])
def test_shared_tensors(place):
    assert example("shared_tensors.py", place) == [
        "a is [2, 32, 50, 3, 84, 84], and ranges over [[1, 1], [2, 2]]; b has 0 nonzero values"
    ]


def test_rollout_store():
    found, missing, resumed = example("rollout_store.py")
    assert found.startswith("rollout 3 has a mean reward of 0.") and missing.startswith(
        'key "rollout/10": nothing'
    )
    assert resumed == "resumed from rollout 4; the same model: True"


def test_rank_update():
    assert example("rank_update.py") == [
        "8 members over 4 ranks: 4 have one process's update",
        "4 members over 3 ranks: 3 have one process's update",
        "3 ranks: distributed rollout failed: rank 1: ValueError: no reward",
    ]


@pytest.mark.long
def test_grpo_learns_and_applies_each_group_once_though_each_process_is_killed():
    *progress, rewards, groups = example("grpo.py", "--chaos")
    first, last = map(float, re.findall(r"\d\.\d+", rewards))
    assert sum(line.startswith("killed") for line in progress) == 3 and last > first + 0.2
    assert re.fullmatch(
        r"of 60 groups, 60 were applied, in 60 uses; 0 were stale, and [1-9]\d* were .*", groups
    )


@pytest.mark.long
def test_trl_grpo_learns_and_generates_each_completion_once_though_each_process_is_killed():
    text = "\n".join(example("trl_grpo.py", "--chaos", "--steps=7"))
    assert re.findall(r"killed the (\w+)", text) == ["generator", "supervisor", "trainer"]
    before, after = re.findall(r"step 5: (.*)", text)
    assert after == f"{before} (no generation: the completions were stored)"
    first, last = map(float, re.search(r"the reward went from (\S+) to (\S+)", text).groups())
    assert last > first + 0.15
    assert "112 completions were generated, and the model was trained on 112" in text
    assert re.search(r"later steps: [\d.]+% in rlshm", text)


def test_ape_x_keeps_its_ratio_and_stores_each_frame_once():
    text = output(sys.executable, ROOT / "examples/apex.py", "--capacity=10000", "--batch=32", "--updates=40")
    steps, megabytes = map(int, re.search(r"40 updates, (\d+) steps, table of (\d+) MB", text).groups())
    assert abs((steps - 500) * 8 - 40 * 32) <= 2048 + 64 and megabytes < 85  # whole, they would be 565


@pytest.mark.long
def test_fast_td3_learns_without_a_gpu():
    (line,) = example("fast_td3.py", "--device=cpu")
    first, last = map(float, re.findall(r"-?\d\.\d+", line))
    assert first < 0.5 and last > 0.75


def test_dqn_in_jax_learns():
    assert int(re.search(r"mean return is (\d+)", example("jax_dqn.py")[-1])[1]) >= 150


def test_a_torchrl_script_learns():
    text = output(sys.executable, ROOT / "examples/torchrl_dqn.py")
    assert int(re.search(r"workers' mean return is (\d+)", text)[1]) >= 150


@pytest.mark.long
def test_a_stable_baselines3_script_learns():
    assert (
        int(re.search(r"mean return (-\d+)", output(sys.executable, ROOT / "examples/sb3_sac.py"))[1]) > -500
    )


def test_the_c_client_shares_its_data_with_python(service):
    assert output(BUILD / "client") == "sampled steps 0 to 3\npulled version 1: 1 2 3\n"
    job = rlshm.attach("from-c")
    assert job.table("replay").read([3])["observation"].tolist() == [[3, 0]]
    assert job.weights("policy").view()["bias"].tolist() == [1, 2, 3]
