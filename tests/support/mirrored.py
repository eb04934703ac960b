"""Random tables, whose mirrors must give what the host gives. The fake driver and real GPUs both run this.

`to_cpu` turns an array of a mirror's batch into a tensor or a NumPy array on the host.
"""

import random

import numpy as np
import torch

import rlshm

FLOATS = ["float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
TYPES = [*FLOATS, "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
SHAPES = [(), (1,), (3,), (4,), (2, 3), (16,), (17,), (0,), (300,), (1031,)]
# The flags of a row, with their shapes; the options of its table; and options that are named only later.
ENDINGS = [
    ({"terminated": (), "truncated": ()}, {}, {}),
    ({"done": (1,), "truncated": (1,)}, {}, {}),
    ({"dones": (), "masks": ()}, {}, {}),
    ({"terminated": (2,), "truncated": ()}, {"episode_end": {"terminated": "all", "truncated": "all"}}, {}),
    ({"terminated": (2,), "truncated": (2,)}, {"episode_end": {"terminated": "any", "truncated": "any"}}, {}),
    ({"done": (), "life_lost": ()}, {}, {"terminated": "life_lost"}),
    ({}, {"episode_end": ()}, {}),
]


def as_bytes(array):
    if isinstance(array, torch.Tensor):
        array = (
            array.contiguous().reshape(-1).view(torch.uint8).numpy() if array.numel() else np.zeros(0, "B")
        )
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def leaves(tree, prefix=""):
    if not hasattr(tree, "items"):
        return {prefix: tree}
    return {
        path: leaf for key, each in tree.items() for path, leaf in leaves(each, f"{prefix}.{key}").items()
    }


class RandomTable:
    def __init__(self, job, seed, **more_options):
        chance = self.chance = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.flags, options, later = ENDINGS[seed % len(ENDINGS)]
        self.flag_type = chance.choice([torch.bool, torch.bool, torch.float32, torch.int16])
        self.fields = {f"f{i}": (TYPES[(seed * 3 + i) % len(TYPES)], chance.choice(SHAPES)) for i in range(3)}
        self.reward = FLOATS[seed % len(FLOATS)], chance.choice([(), (1,), (3,)])
        self.axis = chance.choice([None, None, 0, -1, 1])
        self.frame = chance.choice([(4, 4), (3, 5), (2, 16)])
        if self.axis is not None:
            options = options | {
                "frame_stack": {"obs": 3},
                "next_of": {"obs": "next.obs"},
                "frame_axis": self.axis,
            }
        self.alpha = chance.choice([None, None, 0.7])
        name = f"random-{seed}"
        self.table = job.table(
            name, chance.choice([23, 64, 150]), alpha=self.alpha, **options, **more_options
        )
        self.writers = [self.table.writer(chance.randint(1, 4)) for _ in range(chance.randint(1, 2))]
        self.stacks = {writer: self.random("uint8", (writer.envs, 3, *self.frame)) for writer in self.writers}
        self.write(5)
        if later:
            job.table(name, **later)

    def random(self, dtype, shape):
        dtype = getattr(torch, dtype)
        if dtype == torch.bool:
            return torch.rand(shape, generator=self.generator) < 0.5
        if dtype.is_floating_point:
            return (10 * torch.randn(shape, generator=self.generator, dtype=torch.float64)).to(dtype)
        return torch.randint(128, shape, generator=self.generator).to(dtype)

    def step(self, writer):
        envs, before = writer.envs, self.stacks[writer]
        after = torch.cat([before[:, 1:], self.random("uint8", (envs, 1, *self.frame))], 1)
        self.stacks[writer] = after if self.chance.random() < 0.9 else self.random("uint8", after.shape)
        axis = 1 if self.axis is None else self.axis % 3 + 1
        step = {key: self.random(dtype, (envs, *shape)) for key, (dtype, shape) in self.fields.items()}
        step |= {
            key: (
                (torch.rand((envs, *shape), generator=self.generator) < 0.1 * sum(shape, 1))
                != (key == "masks")
            ).to(self.flag_type)
            for key, shape in self.flags.items()
        }
        step["reward"] = self.random(self.reward[0], (envs, *self.reward[1]))
        return step | {"obs": before.movedim(1, axis), "next": {"obs": after.movedim(1, axis)}}

    def write(self, steps):
        for _ in range(steps):
            writer = self.chance.choice(self.writers)
            mask = torch.rand(writer.envs, generator=self.generator) < 0.9
            writer.append(self.step(writer), mask)
            if self.chance.random() < 0.1:
                self.end_an_episode()

    def end_an_episode(self):
        writer = self.chance.choice(self.writers)
        writer.end_episode(self.chance.randrange(writer.envs))


def assert_same_rows(batch, everything, to_cpu):
    """Each row of a mirror's batch is the host's row of its id, bit for bit, or zeros for padding."""
    ids = np.asarray(to_cpu(batch.ids)).reshape(-1)
    place = {int(each): at for at, each in enumerate(everything.ids)}
    rows = [place[each] if each >= 0 else 0 for each in ids.tolist()]
    expected, found = leaves(everything), leaves(batch)
    if hasattr(everything, "discounts"):
        expected["discounts"], found["discounts"] = everything.discounts, batch.discounts
    for path, array in found.items():
        wanted = as_bytes(expected[path]).reshape(len(place), -1 if expected[path].numel() else 0)[rows]
        wanted[ids < 0] = 0
        np.testing.assert_array_equal(as_bytes(to_cpu(array)), wanted.reshape(-1), path)
    return ids[ids >= 0]


def compare(random_table, mirror, to_cpu):
    table, chance = random_table.table, random_table.chance
    for returns in ({}, {"n_step": chance.choice([1, 2, 3, 7]), "gamma": chance.choice([0.0, 0.9, 1.0])}):
        everything = next(table.epoch(table.capacity, **returns), None)
        if everything is None:
            try:
                mirror.sample(1, timeout=0, **returns)
            except rlshm.Timeout:
                continue
            raise AssertionError("the mirror has a row that the host cannot draw")
        drawn = assert_same_rows(mirror.sample(25 * len(everything.ids), **returns), everything, to_cpu)
        assert set(drawn.tolist()) == set(everything.ids.tolist())
        slices = mirror.sample_slices(
            6, 4, pad=True, weighting=chance.choice(["slice", "episode"]), **returns
        )
        assert len(assert_same_rows(slices, everything, to_cpu)) == np.asarray(to_cpu(slices.mask)).sum()
        parts = [assert_same_rows(part, everything, to_cpu) for part in mirror.epoch(60, **returns)]
        assert sorted(np.concatenate(parts).tolist()) == sorted(everything.ids.tolist())


def check_random_table(job, seed, to_cpu, **options):
    random_table = RandomTable(job, seed, **options)
    table, chance = random_table.table, random_table.chance
    fields = ["f1", "reward", "next"] if seed % 5 == 4 and random_table.axis is None else None
    with table.mirror("cuda:0", fields=fields) as mirror:
        assert len(leaves(mirror.sample(1))) == (3 if fields else 6 + len(random_table.flags))
        for _ in range(4):
            compare(random_table, mirror, to_cpu)
            if chance.random() < 0.15:
                table.clear()
            for _ in range(chance.randint(1, 3)):
                random_table.write(chance.choice([1, 3, 20, 90]))
                mirror.refresh()
            random_table.end_an_episode()
    job.remove(table.name)
