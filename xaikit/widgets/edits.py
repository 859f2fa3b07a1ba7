"""The changes made in a workbench. They lie over the given samples, and outlive a cell's rerun."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from xaikit.core.errors import UnreadableSample, XaikitError
from xaikit.model.identity import identify
from xaikit.samples import saved
from xaikit.samples.containers import Label, Sample, Samples
from xaikit.samples.images import size_of
from xaikit.samples.rasters import NamedBytes

# By a photo's name and a digest of the given sample (None for an upload): what it has become,
# or None if it is removed.
Changes = dict[tuple[str, str | None], Sample | None]


@dataclass
class Work:
    """What this kernel remembers of one set of photos."""

    changes: Changes = field(default_factory=dict)
    earlier: list[Changes] = field(default_factory=list)  # to undo
    saved_in: Path | None = None  # if nothing has changed since
    version: int = 0


KEPT: dict[tuple[Path, str], Work] = {}  # by the folder to save in, and the set of photos


class Edits:
    """It carries on from the last work on these photos: in this kernel, or else as saved."""

    def __init__(self, given: Samples, folder: str | Path) -> None:
        self.given, self.folder = given, Path(folder).expanduser()
        self._positions = {name: i for i, name in enumerate(given.names)}
        self._origin = cache(self._digest_of_given)
        first = Sample(Path())
        with suppress(UnreadableSample):
            first = next(given.items())
        self._blank = Sample(Path(), is_whole=first.is_whole, decoding=first.decoding)
        source = first.source
        self._set = identify(str(source.parent) if isinstance(source, Path) else _content(source))
        key = self.folder.absolute(), self._set
        self.work = KEPT[key] = KEPT.get(key) or self._last_saved()

    @property
    def changed(self) -> dict[str, Sample | None]:
        """The changes by name, but for those of samples that are no longer given like that."""
        changes = self.work.changes.items()
        return {name: sample for (name, origin), sample in changes if origin == self._origin(name)}

    @property
    def outdated(self) -> list[str]:
        """The photos whose changes are set aside, since their given annotations have changed."""
        names = {name for name, origin in self.work.changes if origin and name in self._positions}
        return sorted(names - set(self.changed))

    @property
    def samples(self) -> Samples:
        members = {k: x for k, x in (self._positions | self.changed).items() if x is not None}
        members = members or dict(self._positions)  # a part of the set may be all removed
        fetch = partial(_member, self.given, self._blank)
        keys = [(self._positions.get(name), member) for name, member in members.items()]
        return Samples.lazy(list(members), fetch, self.given.classes, keys)

    def upload(self, name: str, content: bytes) -> Sample:
        """A sample of the file, which is decoded and resized as the first given one is."""
        return replace(self._blank, source=NamedBytes(content, name))

    def add(self, uploads: list[Sample]) -> list[str]:
        """Add them under their files' names, numbered where those are taken."""
        taken, added = {*self.given.names, *self.samples.names}, {}
        for sample in uploads:
            name = saved.unused(Path(str(sample.source)).stem, taken.__contains__)
            added[name] = sample
            taken.add(name)
        self.change(added)
        return list(added)

    def change(self, samples: dict[str, Any]) -> None:
        """Replace these samples, or remove those that are given as None."""
        new = {(name, self._origin(name)): sample for name, sample in samples.items()}
        changes = self.work.changes | new
        self._step({key: x for key, x in changes.items() if x is not None or key[1]})

    def start_over(self) -> None:
        self._step({})

    def undo(self) -> list[str]:
        """Take back the last step, and return the names of the photos that it concerned."""
        if not self.work.earlier:
            raise XaikitError(
                "There is nothing to undo. Start over goes back to the given samples."
            )
        after, before = self.work.changes, self.work.earlier.pop()
        self._become(before)
        keys = before | after
        return [key[0] for key in keys if before.get(key, False) is not after.get(key, False)]

    def _step(self, changes: Changes) -> None:
        self.work.earlier.append(self.work.changes)
        self._become(changes)

    def _become(self, changes: Changes) -> None:
        self.work.changes, self.work.saved_in = changes, None
        self.work.version += 1

    def save(self, folder: str | Path | None, label_text: Callable[[Label], str]) -> list[str]:
        """Write the whole set to a new folder, and return the names of the unusable samples."""
        place = self.folder if folder is None else Path(folder).expanduser()
        origins = {name: self._origin(name) for name in self.changed}
        extra = {"workbench": {"set": self._set, "time": time.time(), "changed": origins}}
        self.work.saved_in, unusable = saved.save_samples(self.samples, place, label_text, extra)
        return unusable

    def _last_saved(self) -> Work:
        """The changes in the newest of folder, folder-2, ... that was made from these photos."""
        is_numbered = re.compile(rf"{re.escape(self.folder.name)}(-\d+)?").fullmatch
        found = []
        for folder in self.folder.parent.glob("*"):
            if is_numbered(folder.name) and saved.is_saved(folder):
                with suppress(XaikitError, KeyError):
                    if (notes := saved.read_index(folder)["workbench"])["set"] == self._set:
                        found.append((notes["time"], folder, notes["changed"]))
        if not found:
            return Work()
        _, folder, origins = max(found)
        samples, work = saved.read_saved(folder.absolute()), Work(saved_in=folder)
        for name, origin in origins.items():
            sample: Any = next(samples[name].items()) if name in samples.names else None
            if origin is None and sample and sample.source.is_file():  # the folder may be deleted
                upload = NamedBytes(sample.source.read_bytes(), sample.source.name)
                sample = replace(sample, source=upload)
            work.changes[name, origin] = sample
        return work

    def _digest_of_given(self, name: str) -> str | None:
        if name not in self._positions:
            return None
        try:
            sample = next(self.given[self._positions[name]].items())
            size = size_of(sample.source)
            objects = [vars(saved.as_box_or_pixels(item, size)) for item in sample.objects]
        except UnreadableSample:
            return "unreadable"
        places = tuple(tuple(item.values()) for item in objects)
        return identify(_content(sample.source), size, sample.label, places)


def _content(source: Any) -> Any:
    """What tells one photo from another: a file's path, or else the pixels."""
    if isinstance(source, Image.Image):
        return source.tobytes()
    return str(source) if isinstance(source, Path) else source


def _member(given: Samples, blank: Sample, key: tuple[int | None, Any]) -> Sample:
    """The key has the place among the given samples, and the changed sample or that place again.

    A change sets the label and the objects. How the photo is read follows the given samples.
    """
    position, changed = key
    sample = next(given[position].items()) if position is not None else None
    if not isinstance(changed, Sample) and sample:
        return sample
    sample = sample or replace(blank, source=changed.source)
    return replace(sample, label=changed.label, objects=changed.objects, fault=changed.fault)
