"""Mutable, compressed and variable fields, cursors and selections, with tensors on a GPU."""

import pytest
import torch

import rlshm


def steps(count, device):
    numbers = torch.arange(count, device=device)
    image = (numbers[:, None, None] + torch.arange(32, device=device).expand(32, 32)).to(torch.uint8)
    return {
        "n": numbers,
        "image": image,
        "latent": torch.zeros(count, 64, device=device),
        "done": numbers % 10 == 9,
    }


def test_latents_go_back_from_the_gpu_and_fresh_slices_come_to_it(job, gpus):
    table, rows = job.table("t", 500, mutable="latent", compress="image"), steps(200, gpus[0])
    table.extend(rows)
    cursor = table.cursor("c", slice_len=8)
    assert cursor.take(2, device=gpus[0])["n"].ravel().tolist() == list(range(16))
    batch = table.sample_slices(40, 8, fresh=cursor, device=gpus[0])
    assert batch["n"][:23].ravel().tolist() == list(range(16, 200))
    assert torch.equal(batch["image"], rows["image"][batch["n"]])
    table.update(batch.ids.to(gpus[0]), {"latent": batch["n"][..., None].expand(40, 8, 64).bfloat16()})
    assert table[16:]["latent"][:, 0].tolist() == list(range(16, 200))


def test_ragged_tensors_from_and_to_the_gpu(job, gpus):
    table = job.table("t", 50, ragged="tokens")
    with table.writer() as writer:
        for n in range(1, 20):
            row = {
                "n": torch.tensor(n, device=gpus[0]),
                "tokens": torch.arange(n, device=gpus[0]),
                "text": "a" * n,
            }
            writer.append(row, wait=False)
    for batch in table.sample(9, device=gpus[0]), next(table.batches(9, device=gpus[0])):
        assert (
            torch.equal(batch.lengths["tokens"], batch["n"])
            and list(map(len, batch["text"])) == batch["n"].tolist()
        )
        assert torch.equal(batch["tokens"].sum(1), batch["n"] * (batch["n"] - 1) // 2)


def test_a_mirror_holds_the_plain_fields_of_a_resized_table(hardware, job, gpus):
    table = job.table("t", 100, mutable="latent", compress="image")
    table.extend(steps(250, gpus[0]))
    with pytest.raises(rlshm.SchemaError, match="field latent is in mutable="):
        table.mirror(gpus[0], fields=["latent"])
    decoded = table.mirror(gpus[0], fields=["image"]).sample(50)
    assert torch.equal(decoded["image"].cpu(), table.read(decoded.ids.cpu())["image"])
    early = table.mirror(gpus[0], fields=["n"])
    table.resize(1000)
    with pytest.raises(rlshm.SchemaError, match="resized"):
        early.sample(1)
    mirror = table.mirror(gpus[0], fields=["n", "done"])
    assert set(mirror.sample(5000)["n"].tolist()) == set(range(150, 250))
    batch = mirror.sample(500, fields=["n"], future={"goal": "n"})
    assert (batch["goal"] >= batch["n"]).all() and (batch["goal"] // 10 == batch["n"] // 10).all()
    assert (mirror.sample_slices(50, 25, cross_episodes=True)["n"].diff() == 1).all()
