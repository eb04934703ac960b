"""Which fields end an episode, terminate it and hold next values: known by name, named, or asked for."""

import shutil
import signal

import numpy as np
import pytest
from processes import ROOT

import rlshm

STEP = np.arange(10)
DIES, TIMES_OUT = STEP == 4, STEP == 9
ENDS = DIES | TIMES_OUT
# With n_step=3 and gamma=0.5, for each row: the last step used, and the discount.
LAST = [2, 3, 4, 4, 4, 7, 8, 9, 9, 9]
DISCOUNTS = [0.125, 0.125, 0, 0, 0, 0.125, 0.125, 0.125, 0.25, 0.5]


def filled(job, fields, **options):
    table = job.table("replay", 100, **options)
    table.extend({"obs": STEP, **({} if "rewards" in fields else {"reward": np.ones(10)}), **fields})
    return table


def returns(table, field=None):
    """In the order of the rows: a field's n-step values, or the discounts."""
    batch = next(table.epoch(100, n_step=3, gamma=0.5))
    return (batch[field] if field else batch.discounts)[np.argsort(batch.ids)].tolist()


@pytest.mark.parametrize(
    "fields",
    [
        {"terminated": DIES, "truncated": TIMES_OUT},
        {"rewards": np.ones(10), "terminals": DIES.astype("f"), "timeouts": TIMES_OUT},
        {"rewards": np.ones(10), "terminations": DIES, "truncations": TIMES_OUT},
        {"is_first": STEP % 5 == 0, "is_last": ENDS, "is_terminal": DIES},
        {"rewards": np.ones(10), "dones": ENDS, "masks": 1.0 - DIES},
        {"dones": ENDS, "timeouts": TIMES_OUT},
    ],
    ids=["gymnasium", "d4rl", "minari", "dreamer", "rlpd", "sb3"],
)
def test_known_names_need_no_option(job, fields):
    table = filled(job, fields | {"next_obs": STEP + 1})
    assert returns(table) == DISCOUNTS
    assert returns(table, "next_obs") == [last + 1 for last in LAST]
    assert set(table.sample_slices(100, 5)["obs"][:, 0]) == {0, 5}
    if "masks" in fields:
        assert returns(table, "masks") == [float(last != 4) for last in LAST]


@pytest.mark.parametrize("episode_end", [(), "timeouts"])
def test_a_return_stops_at_a_flag_that_ends_no_episode(job, episode_end):
    table = filled(job, {"terminals": DIES, "timeouts": TIMES_OUT, "next_obs": STEP}, episode_end=episode_end)
    assert returns(table)[:8] == DISCOUNTS[:8] and returns(table, "next_obs")[:8] == LAST[:8]
    assert returns(table, "reward")[:5] == [1.75, 1.75, 1.75, 1.5, 1]


@pytest.mark.parametrize(
    ("fields", "created", "answer", "discounts"),
    [
        ({"done": ENDS}, {}, {"truncated": None}, [0.125, 0.125, 0, 0, 0] * 2),
        ({"done": ENDS}, {}, {"terminated": None}, [0.125, 0.125, 0.125, 0.25, 0.5] * 2),
        ({"done": ENDS, "info": {"limit": TIMES_OUT}}, {}, {"truncated": ("info", "limit")}, DISCOUNTS),
        ({"over": ENDS, "fell": DIES}, {"episode_end": "over"}, {"terminated": "fell"}, DISCOUNTS),
    ],
)
def test_an_end_of_unknown_kind_is_asked_about_and_any_client_can_answer(
    job, remote, fields, created, answer, discounts
):
    table = filled(job, fields, **created)
    with pytest.raises(rlshm.SchemaError, match="terminated= or truncated="):
        table.sample(1, n_step=2)
    assert table.sample_slices(1, 5).ids.shape == (1, 5)
    remote(job=job, answer=answer).run("job.table('replay', **answer) and None")
    assert returns(table) == discounts


@pytest.mark.parametrize("name", ["obs2", "new_obs", "obs_next", "obs_prime", "discount"])
def test_a_possible_next_value_is_asked_about(job, name):
    table = filled(job, {"terminated": ENDS, name: STEP})
    with pytest.raises(rlshm.SchemaError, match=f"field {name} may .* next_fields="):
        table.sample(1, n_step=2)
    job.table("replay", next_fields=[name])
    assert returns(table, name) == LAST and returns(table, "obs") == STEP.tolist()


def test_two_alike_fields_are_asked_about_only_where_no_next_value_is_known(job):
    wide = np.repeat(STEP, 3).reshape(10, 3)
    table = filled(job, {"terminated": ENDS, "seen": wide, "result": wide})
    with pytest.raises(rlshm.SchemaError, match="next_fields="):
        table.sample(1, n_step=2)
    job.table("replay", next_fields=[])
    assert returns(table, "result") == wide.tolist()
    job.remove("replay")
    assert len(returns(filled(job, {"terminated": ENDS, "seen": wide, "goal": wide, "next_obs": STEP}))) == 10


def test_named_fields_end_episodes_and_are_stored(boot):
    service = boot()
    job = rlshm.attach("test")
    fields = {"fell": DIES, "late": TIMES_OUT, "obs2": STEP}
    table = filled(job, fields, terminated="fell", truncated="late")
    job.table("replay", next_fields="obs2")
    service.stop()
    boot()
    for _ in range(2):
        table = rlshm.open(table.handle)
        assert returns(table) == DISCOUNTS and returns(table, "obs2") == LAST
        assert set(table.sample_slices(100, 5)["obs"][:, 0]) == {0, 5}
        table.clear()
        filled(job, fields)
    for other in ({"terminated": "late"}, {"truncated": None}, {"next_fields": []}):
        with pytest.raises(rlshm.SchemaError, match=f"exists with .*{next(iter(other))}="):
            job.table("replay", **other)


def test_a_wrong_name_changes_nothing_and_a_read_only_client_names_for_itself(job):
    table = filled(job, {"done": ENDS, "fell": DIES})
    for wrong in ({"terminated": "fel"}, {"next_fields": ["ob"]}):
        with pytest.raises(rlshm.SchemaError, match="not a field"):
            job.table("replay", **wrong)
    assert returns(rlshm.attach("test", read_only=True).table("replay", terminated="fell")) == DISCOUNTS
    with pytest.raises(rlshm.SchemaError, match="terminated="):
        returns(table)


@pytest.mark.parametrize("point", ["supervisor.spec_staged", "supervisor.spec_copied"])
def test_a_supervisor_killed_while_it_stores_names_leaves_the_table_whole(start_service, point):
    service = start_service(faults=True)
    job = rlshm.attach("test")
    table = filled(job, {"done": ENDS, "fell": DIES})
    service.faults.arm(point, signal.SIGKILL)
    job.table("replay", terminated="fell")
    assert service.status()["restarts"] == 1
    assert returns(rlshm.open(table.handle)) == DISCOUNTS


# The first of two agents terminates at step 2, and the second meets the time limit at step 4.
AGENTS = {
    "terminated": np.stack([STEP % 5 >= 2, STEP < 0], 1),
    "truncated": np.stack([STEP < 0, STEP % 5 == 4], 1),
}


def test_a_flag_for_each_agent_needs_any_or_all(job):
    table = filled(job, AGENTS)
    for draw in (lambda: table.sample_slices(1, 2), lambda: table.sample(1, n_step=2)):
        with pytest.raises(rlshm.SchemaError, match=r'episode_end=.*"any"'):
            draw()
    with pytest.raises(rlshm.SchemaError, match=r"clear\(\) it first"):
        job.table("replay", episode_end=dict.fromkeys(AGENTS, "all"))
    job.table("replay", episode_end=dict.fromkeys(AGENTS, "any"))
    assert set(table.sample_slices(100, 3)["obs"][:, 0]) == {0, 5}
    with pytest.raises(rlshm.SchemaError, match="the same for each"):
        job.table("replay", episode_end={"terminated": "any", "truncated": "all"})


def test_with_all_an_episode_lasts_until_each_agent_has_ended_in_some_way(job):
    filled(job, AGENTS).clear()
    table = filled(job, AGENTS, episode_end=dict.fromkeys(AGENTS, "all"))
    assert set(table.sample_slices(100, 5)["obs"][:, 0]) == {0, 5}
    assert returns(table) == [0.125, 0.125, 0.125, 0.25, 0.5] * 2


def test_fields_can_be_named_for_a_table_of_format_1(boot, state):
    shutil.copytree(ROOT / "tests/stored" / "format-1", state)
    boot()
    job = rlshm.attach("replay options")
    table = job.table("replay", next_fields=["obs"])
    job.restore(job.checkpoint())
    batch = next(rlshm.open(table.handle).epoch(20, n_step=3))
    assert (batch["obs"][:, 0] > batch.ids).any() and (batch["next"]["obs"] == batch["obs"] + 1).all()
    assert table.ids().tolist() == list(range(5, 25))


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"terminal": STEP == 2, "truncated": STEP < 0}, {"terminated": "terminal"}),
        ({"terminated": STEP < 0, "timeout": STEP == 2}, {"truncated": "timeout"}),
        ({"terminated": STEP < 0, "info": {"TimeLimit": STEP == 2}}, {"truncated": "info.TimeLimit"}),
        ({"next": {"done": STEP == 2, "time_limit": STEP == 2}}, {"truncated": "next.time_limit"}),
        ({"is_first": STEP == 0, "is_terminal": STEP == 2}, {"truncated": None}),
        ({"terminals": STEP == 2}, {"truncated": None}),
    ],
)
def test_an_end_that_no_known_field_may_show_is_asked_about(job, fields, answer):
    with pytest.raises(rlshm.SchemaError, match="truncated="):
        returns(filled(job, fields))
    table = job.table("replay", **answer)
    table.end_episode()
    assert returns(table, "reward")[:4] == [1.75, 1.5, 1, 1.75]
