"""A table in plain Python, to say what the real one may return and how often."""

from collections import Counter, defaultdict

import numpy as np
from rows import tree_map

STACK = 3
SHARING = {"frame_stack": {"obs": STACK}, "next_of": {"obs": ("next", "obs")}}


class Model:
    def __init__(self, capacity, alpha):
        self.capacity, self.alpha = capacity, alpha
        self.rows, self.priorities, self.episodes = {}, {}, []
        self.open = {}  # by stream

    def add(self, stream, id, row, priority):
        if stream not in self.open:
            self.open[stream] = {"ids": [], "ended": False, "stream": stream}
            self.episodes.append(self.open[stream])
        self.open[stream]["ids"].append(id)
        self.rows[id], self.priorities[id] = row, priority
        if row["next"]["terminated"] or row["next"]["truncated"]:
            self.end(stream)

    def end(self, stream):
        self.open.pop(stream, {})["ended"] = True

    def ids(self):
        return sorted(self.rows)[-self.capacity :]

    def leaf(self, id):
        return 1 if self.alpha is None else (self.priorities[id] + 1e-8) ** self.alpha

    def transition(self, chain, gamma):
        last = self.rows[chain[-1]]["next"]
        reward = sum(gamma**k * self.rows[id]["next"]["reward"] for k, id in enumerate(chain))
        return self.rows[chain[0]] | {"next": last | {"reward": reward}}, 0 if last[
            "terminated"
        ] else gamma ** len(chain)

    def later(self, id):
        """The ids of a row's episode, from that row on."""
        return next(each["ids"][each["ids"].index(id) :] for each in self.episodes if id in each["ids"])

    def slices(self, length=1, pad=False, weighting="slice", n_step=1, crosses=False):
        """Each first id's chance, and the chain of n-step ids for each row of its slice."""
        oldest, found, runs = self.ids()[0], {}, defaultdict(list)
        for number, episode in enumerate(self.episodes):
            ids = [id for id in episode["ids"] if id >= oldest]
            usable = len(ids) if episode["ended"] else max(len(ids) - n_step + 1, 0)
            runs[episode["stream"] if crosses else number] += [ids[at : at + n_step] for at in range(usable)]
        for chains in runs.values():
            ids, usable = [chain[0] for chain in chains], len(chains)
            starts = range(usable - length + 1) if usable >= length else range(pad and usable > 0)
            total = sum(self.leaf(ids[start]) for start in starts) if weighting == "episode" else 1
            for start in starts:
                found[ids[start]] = self.leaf(ids[start]) / total, chains[start : start + length]
        return found


class Game:
    """Stacked observations, with each way of starting an episode that wrappers have."""

    def __init__(self, chance, width):
        self.chance, self.width, self.stacks = chance, width, defaultdict(self.reset)

    def frame(self):
        return self.chance.integers(0, 256 if self.chance.random() < 0.9 else 1, self.width, np.uint8)

    def reset(self):
        first = self.frame()
        return np.stack(
            self.chance.choice(
                [[first] * STACK, [first * 0, first * 0, first], [self.frame(), self.frame(), first]]
            )
        )

    def step(self, stream):
        obs = self.stacks[stream] if self.chance.random() < 0.97 else self.reset()
        after = self.stacks[stream] = (
            np.concatenate([obs[1:], [self.frame()]]) if self.chance.random() < 0.97 else self.reset()
        )
        terminated, truncated = self.chance.random(2) < 0.07
        if terminated or truncated:
            del self.stacks[stream]
        outcome = {
            "obs": after,
            "reward": self.chance.normal(size=2),
            "terminated": terminated,
            "truncated": truncated,
        }
        return {"obs": obs, "action": self.chance.integers(99), "next": outcome}


def stacked(rows):
    return tree_map(lambda *leaves: np.stack(leaves), *rows)


def play(table, writers, model, game, steps):
    """One plain writer and two vector writers take turns."""
    chance = game.chance
    for _ in range(steps):
        index = chance.integers(len(writers))
        writer, length = writers[index], chance.integers(1, 6)
        envs = getattr(writer, "envs", 1)
        mask = chance.random((envs, length)) < (0.8 if writer is not table else 2)
        rows = [[game.step((index, env) if kept else None) for kept in mask[env]] for env in range(envs)]
        priorities = chance.random((envs, length)) * 3
        batch, given = stacked([stacked(each) for each in rows]), None if model.alpha is None else priorities
        if writer is table:
            ids = table.extend(tree_map(lambda leaf: leaf[0], batch), priority=given)[None]
        else:
            ids = writer.extend(batch, mask, priority=given)
        for env, step in np.argwhere(mask):
            model.add((index, env), int(ids[env, step]), rows[env][step], priorities[env, step])
        if chance.random() < 0.1:
            env = chance.integers(envs)
            table.end_episode() if writer is table else writer.end_episode(env)
            model.end((index, env))
        if given is not None:
            late = chance.choice(list(model.rows) or [0], 3).tolist()
            model.priorities |= dict.fromkeys(late, (value := chance.random() * 3))
            table.update_priorities(late, value)


def assert_follows(drawn, chances):
    """A chi-squared test at about six standard deviations, with the rarest ids as one."""
    counts, total = Counter(drawn.tolist()), sum(chances.values())
    assert set(counts) <= set(chances)
    expected = np.array([chance / total * len(drawn) for chance in chances.values()])
    seen, rare = np.array([counts[id] for id in chances]), expected < 10
    expected, seen = (
        np.append(expected[~rare], expected[rare].sum() + 3),
        np.append(seen[~rare], seen[rare].sum() + 3),
    )
    assert ((seen - expected) ** 2 / expected).sum() < len(seen) + 6 * np.sqrt(2 * len(seen)) + 10
