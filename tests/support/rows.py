"""Rows and models that show whether they are whole, for the tests and the processes that they start."""

import numpy as np

EPISODE = 7


def rows(writer, first, count, width=8):
    """Each word of a row's payload follows from its writer and its place in that writer's stream."""
    serial = np.arange(first, first + count)
    return {
        "writer": np.full(count, writer, np.int32),
        "payload": (serial * 1000 + writer)[:, None] + np.arange(width),
        "next": {"serial": serial, "done": serial % EPISODE == EPISODE - 1},
    }


def row(writer, serial, width=8):
    return tree_map(lambda leaf: leaf[0], rows(writer, serial, 1, width))


def tree_map(function, *trees):
    if isinstance(trees[0], dict):
        return {key: tree_map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    return function(*trees)


def assert_whole(batch):
    serial, payload = batch["next"]["serial"], batch["payload"]
    assert (payload == (serial * 1000 + batch["writer"])[..., None] + np.arange(payload.shape[-1])).all()
    assert (batch["next"]["done"] == (serial % EPISODE == EPISODE - 1)).all()


def assert_whole_slices(batch):
    assert_whole(batch)
    assert (batch["writer"] == batch["writer"][:, :1]).all()
    assert (np.diff(batch["next"]["serial"]) == 1).all()
    assert not batch["next"]["done"][:, :-1].any()


def assert_future(batch):
    """With future={"later": "payload"}: that is a whole payload, from the row's episode and not before it."""
    assert_whole(batch)
    later, serial = batch["later"], batch["next"]["serial"]
    step, rest = np.divmod(later[..., 0] - batch["writer"], 1000)
    assert (np.diff(later) == 1).all() and not rest.any()
    assert (step >= serial).all() and (step // EPISODE == serial // EPISODE).all()


def stored(table):
    batch = table.read(table.ids())
    assert_whole(batch)
    return batch


def model(value, size=1000):
    return {"a": np.full(size, value, np.int64), "b": np.full(size, value, np.int64)}


def value_of(state):
    """The one value that fills a whole version."""
    value = int(state["a"][0])
    assert (state["a"] == value).all() and (state["b"] == value).all()
    return value


def blob(number, size):
    return {"number": number, "data": np.arange(size) + number}


def is_blob(value, number):
    return value["number"] == number and np.array_equal(value["data"], np.arange(len(value["data"])) + number)


def contents(job):
    """All that a job has, in a form that can be compared."""
    found = {}
    for resource in job.status()["things"]:
        if resource["kind"] == "weights":
            weights = job.weights(resource["name"])
            found[resource["name"]] = weights.version and (weights.version, value_of(weights.view()))
        elif len(table := job.table(resource["name"])):
            batch = stored(table)
            found[resource["name"]] = [
                part.tolist() for part in (batch.ids, batch["writer"], batch["next"]["serial"])
            ]
        else:
            found[resource["name"]] = table.capacity
    return found


def assert_uniform(drawn, population):
    """A two-sided chi-squared test. By Laurent and Massart's bounds, which hold for few values too, chance
    alone fails each side less than once in e ** 12.5 times."""
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == sorted(population)
    expected, freedom = drawn.size / len(values), len(values) - 1
    excess, margin = ((counts - expected) ** 2 / expected).sum() - freedom, 5 * np.sqrt(2 * freedom)
    assert -margin < excess < margin + 25
