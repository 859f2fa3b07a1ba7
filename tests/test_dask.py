import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

import xaikit as xk
from tests.folders import run, wait_until, write_shapes
from xaikit.samples.portable import portable

distributed = pytest.importorskip("distributed")
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
LOOPBACK["worker_dashboard_address"] = "127.0.0.1:0"
LOOPBACK["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def assert_same(folder, expected):
    pd.testing.assert_frame_equal(xk.load_scores(folder), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_a_worker_is_killed_midway(client, tmp_path, shapes_model):
    notes = tmp_path / "notes"

    def area(heatmap):
        """Notes who computes it. From the fourth batch on, waits for the go-ahead."""
        with open(notes, "a") as file:
            print(os.getpid(), file=file)
        if len(notes.read_text().split()) > 3 * 4:
            wait_until((tmp_path / "go").exists)
        return heatmap.mean((1, 2))

    def kill_one():
        try:
            wait_until(lambda: notes.exists() and len(notes.read_text().split()) > 3 * 4)
            victim = int(notes.read_text().split()[3 * 4])
            assert victim in workers
            os.kill(victim, signal.SIGKILL)
        finally:
            (tmp_path / "go").touch()

    workers = set(client.run(os.getpid).values())
    models = {"plain": shapes_model, "folded": xk.canonize(shapes_model)}
    job = (models, xk.make_shapes(40), ["smoothgrad(draws=2)", "lrp_epsilon_plus"], ["iou", area])
    options = {"batch_size": 4, "controls": False}
    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill_one)
        xk.make_report(*job, folder=tmp_path / "out", client=client, **options)
        killing.result()
    computers = set(map(int, notes.read_text().split()))
    assert workers <= computers and os.getpid() not in computers
    assert_same(tmp_path / "out", xk.evaluate(*job, **options))


@pytest.mark.slow
def test_the_command_needs_no_files_or_code_on_the_workers(client, tmp_path):
    write_shapes(tmp_path, 6)
    (tmp_path / "parts.py").write_text("def soften(x):\n    return x.tanh()\n")
    (tmp_path / "nets.py").write_text(
        "from torch import nn\nimport parts\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)\n"
        "    def forward(self, x):\n"
        "        return parts.soften(self.norm(self.conv(x))).mean((2, 3))\n"
    )
    options = "--model nets:Net --classes circle,square,triangle,cross --size 32 --images photos "
    options += "--mean 0 --std 1 "
    options += "--annotations boxes.csv --explainer saliency --metric iou,deletion --canonized"
    for more in (["--out", "here"], ["--out", "there", "--scheduler", client.scheduler.address]):
        result = run(tmp_path, *options.split(), *more)
        assert result.returncode == 0, result.stderr
    assert xk.load_scores(tmp_path / "there")["value"].notna().all()
    assert_same(tmp_path / "there", xk.load_scores(tmp_path / "here"))
    assert run(tmp_path, *options.split(), "--out", "there").returncode == 0  # the same run


@pytest.mark.slow
def test_a_workers_error_is_the_users_error(client, tmp_path, shapes_model, shapes):
    with pytest.raises(xk.XaikitError, match="1 scores for 4 images"):
        xk.make_report(shapes_model, shapes, "edges", lambda heatmap: 0.5, tmp_path, client)


def test_a_run_that_loses_its_cluster_resumes_without_one(tmp_path, shapes_model):
    def area(heatmap):
        (tmp_path / "begun").touch()
        wait_until((tmp_path / "go").exists)
        return heatmap.mean((1, 2))

    def leave():
        try:
            wait_until((tmp_path / "begun").exists)
            one.close()
        finally:
            (tmp_path / "go").touch()

    job = (shapes_model, xk.make_shapes(4), "edges", area)
    with (
        distributed.LocalCluster(processes=False, n_workers=1, **LOOPBACK) as cluster,
        distributed.Client(cluster) as one,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(leave)
        with pytest.raises(xk.XaikitError, match="resumes"):
            xk.make_report(*job, folder=tmp_path, client=one, batch_size=1)
    xk.make_report(*job, folder=tmp_path)
    assert_same(tmp_path, xk.evaluate(*job))


def test_the_notes_are_those_of_a_run_without_a_cluster(tmp_path, shapes_model):
    def picky(model, images, target):
        raise xk.NotApplicable("It needs attention.")

    backwards = xk.wrap_model(shapes_model, classes=shapes_model.classes[::-1])
    job = (backwards, xk.make_shapes(8), [picky, "saliency"], "iou")
    with distributed.Client(processes=False, n_workers=1, **LOOPBACK) as one:
        xk.make_report(*job, folder=tmp_path, client=one, batch_size=3)
    notes = xk.load_scores(tmp_path).attrs["notes"]
    assert len(notes) == 2 and notes == xk.evaluate(*job).attrs["notes"]


def test_workers_decode_the_photos_and_name_the_broken_ones(tmp_path, shapes_model):
    photos, boxes = write_shapes(tmp_path, 7)
    samples = xk.load_samples(photos, boxes)
    files = sorted(photos.iterdir())
    files[0].write_text("no picture")
    files[1].write_bytes(files[1].read_bytes()[:200])
    files[6].unlink()
    job = (shapes_model, samples, "grad_cam", "pixel_energy")
    with pytest.warns(UserWarning, match="3 images count as undefined"):
        with distributed.Client(processes=False, n_workers=1, **LOOPBACK) as one:
            xk.make_report(*job, folder=tmp_path / "out", client=one, batch_size=2)
        expected = xk.evaluate(*job)
        xk.make_report(*job, folder=tmp_path / "out")  # it finds the saved images unchanged
    assert_same(tmp_path / "out", expected)
    assert xk.load_scores(tmp_path / "out").attrs["problems"] == expected.attrs["problems"]

    sent = portable(next(samples[3:].items()))
    assert sent.source.getvalue() == files[3].read_bytes()


def test_threads_share_no_random_state(tmp_path, shapes_model):
    def noise(model, images, target):
        return torch.rand_like(images)

    stored = torch.rand(12, 64, 64, generator=torch.Generator().manual_seed(0))
    job = (shapes_model, xk.make_shapes(12), [noise, {"stored": stored}], "pixel_energy")
    options = {"batch_size": 1, "target": [0, 1, 2] * 4}
    with distributed.Client(processes=False, n_workers=1, threads_per_worker=4, **LOOPBACK) as one:
        xk.make_report(*job, folder=tmp_path, client=one, **options)
    assert_same(tmp_path, xk.evaluate(*job, **options))
