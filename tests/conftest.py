import gc
import os
from pathlib import Path

import pytest

import xaikit as xk

# Before torch loads, so that workers do not fight over cores and sums round alike everywhere.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def free_graphs(request):
    """A graph is a reference cycle, so the weights in it would otherwise pile up for many tests."""
    yield
    if request.node.get_closest_marker("slow"):
        gc.collect()


@pytest.fixture(scope="session")
def reference():
    """Real data sets that may not ship with the project. Tests that want them skip without."""
    folder = os.environ.get("XAIKIT_REFERENCE_DATA")
    if not folder:
        pytest.skip("XAIKIT_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def resnet18():
    return xk.load_model("resnet18")


@pytest.fixture(scope="session")
def shapes_model():
    return xk.load_model("shapes")


@pytest.fixture
def shapes():
    return xk.make_shapes(4)


@pytest.fixture
def exports(monkeypatch):
    """Gets an entry for each call of torch.export."""
    import torch

    calls, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: calls.append(1) or export(*a, **k))
    return calls
