"""Values of a program's own types."""

import dataclasses
import io
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import rlshm


@rlshm.register
class Turn(NamedTuple):
    role: str
    tokens: np.ndarray


@rlshm.register
@dataclasses.dataclass(frozen=True, slots=True)
class Rollout:
    turns: list
    reward: float = 0.0

    def __post_init__(self):
        object.__setattr__(self, "reward", self.reward * 2)


def to_png(image):
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


rlshm.register(
    Image.Image,
    name="image",
    to_tree=to_png,
    from_tree=lambda png: Image.open(io.BytesIO(png), formats=["PNG"]),
)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1"])
def test_an_image_keeps_its_mode_and_colours(service, framework, mode):
    job, image = rlshm.attach("test", framework=framework), Image.new("RGB", (3, 2), "red").convert(mode)
    job.put("image", image)
    got = job.get("image")
    assert got.mode == mode and got.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_values_come_back_as_their_types_from_the_store_a_queue_and_weights(job, tmp_path):
    Image.new("RGB", (3, 2), "red").save(tmp_path / "red.png")
    value = {
        "rollout": Rollout([Turn("user", np.arange(3))], 1.5),
        "screen": Image.open(tmp_path / "red.png"),
    }
    job.put("key", value), job.queue("q").put(value), job.weights("w").publish(value)
    with job.queue("q").take() as lease:
        for got in job.get("key"), job.view("key"), lease.groups[0].samples[0], job.weights("w").view():
            (turn,) = got["rollout"].turns
            assert (type(got["rollout"]), got["rollout"].reward, type(turn), turn.role) == (
                Rollout,
                3,
                Turn,
                "user",
            )
            assert turn.tokens.tolist() == [0, 1, 2] and got["screen"].getpixel((0, 0)) == (255, 0, 0)


def test_a_reader_that_has_not_registered_the_name_gets_the_plain_tree(job, remote):
    job.put("key", Rollout([Turn("user", 7)], 1.0))
    assert remote(job=job).run("job.get('key')") == {"turns": [{"role": "user", "tokens": 7}], "reward": 2.0}


def test_fields_are_filled_in_place_and_other_types_are_refused(job):
    job.put("key", Rollout([Turn("user", np.arange(3))], 1.0)), job.put("image", Image.new("L", (1, 1)))
    into = Rollout([Turn("", tokens := np.zeros(3, int))])
    assert job.get("key", into=into) is into and (into.reward, into.turns[0].role) == (2, "user")
    assert into.turns[0].tokens is tokens and tokens.tolist() == [0, 1, 2]
    with pytest.raises(rlshm.SchemaError, match="'image', which cannot be filled in place"):
        job.get("image", into=Image.new("L", (1, 1)))


def test_a_class_that_has_changed_gets_its_defaults_or_an_error(job):
    def define(*fields):
        return rlshm.register(dataclasses.make_dataclass("Changing", fields))

    job.put("key", define("a", "b")(1, 2))
    assert define("a", "b", ("c", int, 3))(1, 2, 3) == job.get("key")
    for fields, message in ("a", "field 'b' that the class lacks"), ("abc", "no field 'c'"):
        define(*fields)
        with pytest.raises(rlshm.SchemaError, match=message):
            job.get("key")


def test_what_cannot_be_registered_or_stored_is_refused(job):
    @dataclasses.dataclass(frozen=True)
    class Longer(Rollout):
        more: int = 0

    with pytest.raises(rlshm.SchemaError, match=r"field a is of type Longer.*rlshm\.register"):
        job.put("key", {"a": Longer([])})
    for cls, options, message in [
        (Longer, {"name": "Rollout"}, "is the name of"),
        (Longer, {"name": "a\nb"}, "printable"),
        (complex, {}, "needs both"),
        (bool, {}, "not a container or a plain value"),
    ]:
        with pytest.raises(rlshm.SchemaError, match=message):
            rlshm.register(cls, **options)
