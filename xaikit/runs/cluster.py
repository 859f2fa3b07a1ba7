"""Scoring batches on the workers of a Dask cluster."""

import pickle
import sys
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import islice
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker, wait
from distributed.client import ClosedClientError

from xaikit.core.errors import XaikitError
from xaikit.core.isolation import private_copy, standard_modes
from xaikit.evaluation.plan import Plan, Scored
from xaikit.evaluation.reading import Problems, Reading, Request
from xaikit.model.cache import prepare
from xaikit.model.identity import is_own
from xaikit.model.wrapper import Model
from xaikit.runs.store import Store
from xaikit.samples.containers import Samples
from xaikit.samples.portable import portable

RESUME = "Run the same again: it resumes."
_PLANS: dict[str, Plan] = {}


def score_on(
    client: Client,
    plan: Plan,
    models: dict[str, Model],
    samples: Samples,
    store: Store,
    advance: Callable[[int], Any],
) -> None:
    """Save each batch's scores as they come. Two for each worker are under way at most."""

    def submit(*task: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return client.submit(*task, pure=False)

    # A task's result, unlike scattered data, outlives the workers that hold it.
    packed, token = submit(bytes, _pack(plan, models)), uuid.uuid4().hex
    running: set[Any] = set()
    parts = plan.parts(samples)
    try:
        while True:
            room = 2 * max(1, len(client.nthreads())) - len(running)
            for part in islice(parts, max(0, room)):
                wanted = pickle.dumps([_to_send(request) for request in plan.requests(part)])
                running.add(submit(_score, token, packed, wanted, samples.classes))
            if not running:
                return
            for future in wait(list(running), return_when="FIRST_COMPLETED").done:
                digests, scores, problems = future.result()
                running.remove(future)
                store.save(digests, scores)
                plan.problems.update(problems)
                advance(len(scores) + len(problems))
    except KilledWorker as error:
        raise XaikitError(f"Workers keep dying, perhaps for lack of memory. {RESUME}") from error
    except (CancelledError, ClosedClientError) as error:
        raise XaikitError(f"The connection to the cluster was lost. {RESUME}") from error
    finally:
        for future in (*running, packed):
            future.release()


def _to_send(request: Request) -> Request:
    """A pickled view would take along all that it is a view of."""
    heatmaps = {name: heatmap.clone() for name, heatmap in request.heatmaps.items()}
    return request._replace(sample=portable(request.sample), heatmaps=heatmaps)


@standard_modes()
def _pack(plan: Plan, models: dict[str, Model]) -> bytes:
    """The plan without its working copies, and without what travels in the batches."""
    plain = {
        name: (Model(private_copy(model.net).cpu(), **model.options()), plan.models[name].shape)
        for name, model in models.items()
    }
    explainers = [replace(e, heatmaps=e.heatmaps and {}) for e in plan.explainers]
    plan = replace(plan, models={}, explainers=explainers, targets={}, accuracy=None)
    # Workers lack the user's own files, so that code travels too.
    registered = cloudpickle.list_registry_pickle_by_value()
    local = [
        module
        for name, module in list(sys.modules.items())
        if is_own(name) and name not in registered and name == getattr(module, "__name__", None)
    ]
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps((plain, plan))
    except (TypeError, pickle.PicklingError) as error:
        raise XaikitError(f"A model or function cannot be sent to the workers: {error}") from error
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)


def _score(
    token: str, packed: bytes, wanted: bytes, classes: list[str] | None
) -> tuple[dict[str, str], dict[str, Scored], Problems]:
    """On a worker: each image's digest and scores, and why the others cannot be read."""
    with standard_modes():  # under its lock, only one thread unpacks the plan
        if token not in _PLANS:
            _PLANS.clear()
            try:
                plain, plan = pickle.loads(packed)
            except ImportError as error:
                raise XaikitError(f"A worker lacks a package: {error}") from error
            _PLANS[token] = replace(plan, models={k: prepare(*x) for k, x in plain.items()})
        plan = _PLANS[token]
    problems: Problems = {}
    batch = Reading(pickle.loads(wanted), classes, plan.models.values()).finish(problems)
    return batch.digests(), plan.score(batch) if batch.names else {}, problems
