import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import xaikit as xk
from xaikit.core.errors import UnreadableSample
from xaikit.samples.containers import Box, Pixels, Sample


@pytest.fixture
def samples():
    images = torch.linspace(0, 1, 4 * 3 * 8 * 8).view(4, 3, 8, 8)
    return xk.Samples(images, [3, 1, 4, 1], images[:, 0] > 0.5, names=list("abcd"))


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (1, [1]),
        (-1, [3]),
        ("c", [2]),
        (slice(1, None, 2), [1, 3]),
        (["d", 0], [3, 0]),
        (torch.tensor([True, False, False, True]), [0, 3]),
    ],
)
def test_indexing_keeps_everything_together(samples, index, rows):
    part = samples[index]
    assert part.names == ["abcd"[row] for row in rows]
    for field in "images", "labels", "masks":
        assert torch.equal(getattr(part, field), getattr(samples, field)[rows])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": [1, 2, 3]}, "3 labels for 2 images"),
        ({"labels": [0.5, 1]}, "class indices or names"),
        ({"masks": torch.ones(2, 4, 5)}, "shape"),
        ({"masks": torch.arange(32).view(2, 4, 4)}, "binary"),
        ({"names": ["a", "a"]}, "different names"),
    ],
)
def test_mismatches_are_refused(options, cause):
    with pytest.raises(xk.XaikitError, match=cause):
        xk.Samples(torch.zeros(2, 3, 4, 4), **options)


def test_a_pickled_slice_carries_only_itself():
    samples = xk.Samples(torch.ones(200, 3, 16, 16), 1)
    data = pickle.dumps(samples[:2])
    assert len(data) < 3 * 3 * 16 * 16 * 4
    assert torch.equal(pickle.loads(data).images, torch.ones(2, 3, 16, 16))


def test_a_box_covers_the_pixels_between_its_edges():
    rng = np.random.default_rng(0)
    for _ in range(50):
        (left, right), (top, bottom) = np.sort(rng.integers(0, 10, (2, 2)))
        mask = Box(left, top, right, bottom).draw(12, 9)
        assert mask.sum() == mask[top:bottom, left:right].sum() == (right - left) * (bottom - top)
    assert Box(-1, -1, 13, 10).draw(12, 9).all()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"objects": (Box(0, 0, 20, 5),)}, "outside its 12 x 8 picture"),
        ({"objects": (Box(5, 0, 2, 5),)}, "ends before it starts"),
        ({"objects": (Box(0, 0, float("nan"), 5),)}, "nan"),
        ({"objects": (Pixels(np.ones((12, 8), bool)),)}, "mask is 8 x 12"),
        ({"size": (8, 12)}, "annotated at 8 x 12, but upright it is 12 x 8"),
    ],
)
def test_annotations_that_do_not_fit_are_refused(fields, cause):
    with pytest.raises(UnreadableSample, match=cause):
        Sample(Image.new("RGB", (12, 8)), **fields).read((3, 4, 4))


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_a_list_of_comparisons_selects_whatever_their_type(kind):
    samples = xk.Samples(torch.zeros(3, 1, 2, 2), names=list("abc"))
    assert samples[[label == 7 for label in kind([5, 6, 7])]].names == ["c"]
    with pytest.raises(xk.XaikitError, match="2 of True or False for 3 images"):
        samples[[label == 7 for label in kind([6, 7])]]


def test_names_must_differ_as_text():
    with pytest.raises(xk.XaikitError, match="different names"):
        xk.Samples(torch.zeros(2, 1, 2, 2), names=[1, "1"])


def test_label_map_takes_numpys_numbers_and_refuses_what_is_no_class():
    kitten = xk.load_samples(label_map={"tiger cat": np.int64(3)})["kitten"]
    assert torch.equal(kitten.labels, torch.tensor([3]))
    for wrong in ({"tiger cat": [1, 2]}, ["tabby"]):
        with pytest.raises(xk.XaikitError, match="label_map"):
            xk.load_samples(label_map=wrong)


def test_the_bundled_photos_do_not_ignore_arguments():
    plain, reversed_ = (xk.load_samples(bands=x)[0].images for x in (None, [2, 1, 0]))
    assert torch.equal(reversed_, plain.flip(1))
    with pytest.raises(xk.XaikitError, match="are for mask files"):
        xk.load_samples(mask_values=[2])
