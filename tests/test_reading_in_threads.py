"""Threads that read samples at once get what one thread gets."""

import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from threading import get_ident

import torch
from PIL import Image
from torchvision import transforms

import xaikit as xk
from tests.folders import wait_until, write_shapes
from tests.nets import plain
from xaikit.model.preprocessing import Preprocessing
from xaikit.samples.containers import Box, Sample

SHAPE = (3, 32, 32)
CROP = transforms.Compose([transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()])


def assert_the_same_in_threads(samples, transform=None):
    def read(i):
        image, objects = next(samples[i : i + 1].items()).read(SHAPE, transform)
        return torch.cat([image, *(mask[None] for _, mask in objects)])

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(read, range(len(samples))))
    assert all(torch.equal(each, read(i)) for i, each in enumerate(found))


def test_files_and_their_boxes():
    assert_the_same_in_threads(xk.load_samples()[:8])


def test_one_upload_shared_by_all():
    upload = io.BytesIO(next(xk.load_samples().items()).source.read_bytes())
    members = {str(i): Sample(upload, objects=(Box(i, 0, 150, 150),)) for i in range(12)}
    assert_the_same_in_threads(xk.Samples.of(members), Preprocessing(CROP))


def test_a_random_dataset_keeps_its_images_and_the_global_state():
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            time.sleep(0.002)
            return Image.new("L", (32, 32), random.randrange(256))

    before = random.getstate()
    assert_the_same_in_threads(xk.load_samples(Slow()))
    assert random.getstate() == before


def test_a_photos_boxes_share_one_look_at_the_padding():
    calls = []
    transform = Preprocessing(lambda photo: calls.append(1) or CROP(photo))
    calls.clear()
    Sample(Image.new("RGB", (50, 60)), objects=(Box(5, 5, 30, 30),) * 3).read(SHAPE, transform)
    assert len(calls) == 1 + 3 + 1  # the photo, its boxes, and a black photo


def test_the_next_batch_is_read_while_one_is_scored(tmp_path, shapes_model, monkeypatch):
    samples, readers, read = xk.load_samples(*write_shapes(tmp_path, 6)), [], Sample.read
    monkeypatch.setattr(Sample, "read", lambda *x: readers.append(get_ident()) or read(*x))
    seen = []

    def waiting(heatmap):
        wait_until(lambda: len(readers) >= min(6, 2 * len(seen) + 4))
        seen.append(len(readers))
        return heatmap.mean((1, 2))

    xk.evaluate(shapes_model, samples, "edges", waiting, batch_size=2, controls=False)
    assert seen == [4, 6, 6] and get_ident() not in readers


def test_a_users_own_transform_stays_on_their_thread(tmp_path):
    threads = set()

    def transform(photo):
        threads.add(get_ident())
        return CROP(photo)

    xk.predict(xk.wrap_model(plain(), transform=transform), write_shapes(tmp_path, 4)[0])
    assert threads == {get_ident()}
