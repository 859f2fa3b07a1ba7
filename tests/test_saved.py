"""The folder that the workbench saves holds the whole set, and opens as it was."""

import json
import random as chance
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import xaikit as xk
from tests.bench import assert_same, member, own_folder, sideways_jpeg  # noqa: F401
from tests.nets import random
from xaikit.samples.containers import Box, Pixels, Sample
from xaikit.samples.formats.common import Fractions, Polygon
from xaikit.samples.saved import save_samples

RELEASED = Path(__file__).with_name("released") / "my-photos"
NAMES = [
    "a",
    "A",
    "cats/a",
    "cats_a",
    ".hidden",
    "=1+1",
    "猫",
    'x,"y"',
    "a_mask_1",
    "n" * 300,
    "007",
]
LABELS = [None, 0, 3, "3", "cat", "=cat", " two  words", "猫"]


def save(samples, folder="kept"):
    return save_samples(samples, Path(folder), lambda x: "" if x is None else str(x), {})[0]


def random_set(seed):
    dice, values, items = chance.Random(seed), np.random.default_rng(seed), {}
    for number, name in enumerate(dice.sample(NAMES, len(NAMES))):
        width, height = dice.randint(8, 40), dice.randint(8, 40)
        mode = dice.choice(["RGB", "L", "RGBA", "P", "1", "CMYK"])
        picture = Image.fromarray(values.integers(0, 256, (height, width, 4), np.uint8))
        picture = (picture if mode == "RGBA" else picture.convert("RGB")).convert(mode)
        picture.save(file := Path(f"{number}.{'jpg' if mode == 'CMYK' else 'png'}").absolute())
        tensor = random(dice.choice([1, 3, 5]), height, width, seed=number)
        kinds = [
            Box(dice.random(), 1, width - 1.5, height),
            Pixels(values.random((height, width)) > 0.5),
            Pixels(values.random((2 * height, 2 * width)) > 0.5),
            Pixels(np.zeros((height, width), bool)),
            Polygon((0, 0, width, 2, 3, height)),
            Fractions((0.1, 0.2, dice.uniform(0.5, 1), 1)),
        ]
        objects = [replace(x, label=dice.choice(LABELS)) for x in dice.sample(kinds, number % 4)]
        source, label = dice.choice([file, picture, tensor]), dice.choice(LABELS)
        items[name] = Sample(source, label, tuple(objects), is_whole=dice.random() < 0.5)
    samples = xk.Samples.of(items)
    samples.classes = dice.choice([None, list("wxyz")])
    return samples


@pytest.mark.parametrize("seed", range(6))
def test_any_set_comes_back_the_same_and_so_does_its_copy(seed):
    samples = random_set(seed)
    again = xk.load_samples(save(samples))
    assert_same(again, samples)
    assert_same(xk.load_samples(save(again)), samples)


def test_the_table_is_there_for_other_programs_with_a_box_around_each_mask():
    mask = np.zeros((80, 40), bool)
    mask[10:20, 5], mask[15, 5:30] = True, True
    (photo := Path("phone.jpg")).write_bytes(sideways_jpeg())
    folder = save(
        xk.Samples.of({"a": Sample(photo, "=x", (Pixels(mask, "=x"), Box(1, 2.5, 3, 4)))})
    )
    rows = (folder / "boxes.csv").read_text("utf-8-sig").splitlines()
    assert rows[1:] == ["photos/a.jpg,'=x,5,10,30,20", "photos/a.jpg,,1,2.50,3,4"]
    assert (folder / "photos/a.jpg").read_bytes() == sideways_jpeg()
    for images in folder / "photos", folder:
        (sample,) = xk.load_samples(images, folder / "boxes.csv").items()
        assert sample.objects == (Box(5, 10, 30, 20, "=x"), Box(1, 2.5, 3, 4))


def test_a_folder_of_0_1_0_opens_whole(resnet18):
    expected = {
        "=bee": (None, (Box(5, 4, 30, 20),)),
        "dog_and_cat": (
            "tiger cat",
            (Box(25, 8, 47, 38, "tiger cat"), Box(0, 1, 19, 40, "German shepherd")),
        ),
        "kitten": ("tabby", ()),
        "koala": (None, ()),
    }
    bench = xk.workbench(resnet18, RELEASED)
    as_documented = xk.load_samples(RELEASED / "photos", RELEASED / "boxes.csv")
    for samples in xk.load_samples(RELEASED), as_documented, xk.load_samples(bench.save()):
        found = {name: member(samples, name) for name in samples.names}
        assert {name: (x.label, x.objects) for name, x in found.items()} == expected


def test_photos_beside_such_a_folders_own_are_not_dropped():
    shutil.copytree(RELEASED, "set")
    Path("set/more.jpg").write_bytes(sideways_jpeg())
    assert len(xk.load_samples("set")) == 5


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(shapes):
    Path("kept").write_text("my notes")
    Path("kept-2").mkdir()
    assert save(shapes) == Path("kept-3") and Path("kept").read_text() == "my notes"

    def interrupt(index):
        if index:
            raise KeyboardInterrupt
        return member(shapes, 0)

    with pytest.raises(KeyboardInterrupt):
        save(xk.Samples.lazy(["a", "b"], interrupt))
    assert not Path("kept-4").exists()
    for folder, message in ("kept/inside", "Cannot save in kept"), (".", "name of a new folder"):
        with pytest.raises(xk.XaikitError, match=message):
            save(shapes, folder)


def test_damaged_and_missing_photos_stay_in_the_set_as_unusable():
    Path("bad.jpg").write_text("text")
    Path("good.jpg").write_bytes(sideways_jpeg())
    Path("boxes.csv").write_text("image,label\nbad.jpg,a\ngood.jpg,b\ngone.jpg,c\n")
    with pytest.warns(UserWarning):
        samples = xk.load_samples(".", "boxes.csv")
    folder, unusable = save_samples(samples, Path("kept"), str, {})
    assert unusable == ["bad", "gone"] and (folder / "photos/bad.jpg").read_text() == "text"
    with pytest.warns(UserWarning, match="2 of the 3 images"):
        assert xk.load_samples(folder).labels == ["a", "b", None]


def test_a_copy_among_the_photos_is_not_loaded_with_them():
    Path("a.jpg").write_bytes(sideways_jpeg())
    save(xk.load_samples("."))
    assert xk.load_samples(".").names == ["a"]


def test_arguments_win_over_what_was_saved(shapes):
    first = shapes.classes[shapes.labels[0]]
    again = xk.load_samples(save(shapes), label_map={first: "mine"}, resize="whole")
    assert again.labels[:2] == ["mine", shapes.classes[shapes.labels[1]]]
    assert member(again, 0).is_whole and torch.equal(again.masks, shapes.masks)


def test_later_changes_to_the_folder_are_named(shapes):
    folder = save(shapes)
    with open(folder / "boxes.csv", "a") as table:
        table.write("photos/0.tif,a,1,1,5,5\n")
    with pytest.warns(UserWarning, match="boxes.csv has changed"):
        xk.load_samples(folder)
    folder = save(shapes)
    (folder / "photos/new.jpg").write_bytes(sideways_jpeg())
    with pytest.warns(UserWarning, match="photos/ has changed"):
        xk.load_samples(folder)
    folder = save(shapes)
    next((folder / "masks").iterdir()).unlink()
    with pytest.warns(UserWarning, match="1 of the 4 images.*\n.*_mask_1.png"):
        xk.load_samples(folder)
    index = json.loads((folder / "samples.json").read_text()) | {"xaikit samples format": 2}
    for text, message in (
        (json.dumps(index), "newer xaikit"),
        (json.dumps(index)[:60], "Cannot read"),
    ):
        (folder / "samples.json").write_text(text)
        with pytest.raises(xk.XaikitError, match=message):
            xk.load_samples(folder)


def test_a_class_folders_name_that_is_not_utf_8_is_saved():
    samples = xk.Samples(torch.zeros(1, 3, 4, 4), "caf\udce9", names=["\udce9"])
    folder, unusable = save_samples(samples, Path("kept"), str, {})
    assert (xk.load_samples(folder).labels, unusable) == (["caf\udce9"], [])
