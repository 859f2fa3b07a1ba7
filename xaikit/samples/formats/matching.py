"""Finding the image files, and the one that an annotation speaks of."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from xaikit.core.errors import XaikitError
from xaikit.samples.images import SUFFIXES


def files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files of these kinds at any depth, sorted. Hidden files and folders are passed over."""

    def refuse(error: OSError) -> None:
        raise XaikitError(f"Cannot list {error.filename}: {error.strerror}.")

    found = []
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(place)
        inner = {name: here / name for name in folders if not name.startswith((".", "__MACOSX"))}
        above = {parent.resolve() for parent in [here, *here.parents]} if inner else ()
        folders[:] = [name for name, path in inner.items() if path.resolve() not in above]
        found += [here / x for x in names if x[0] != "." and x.lower().endswith(tuple(suffixes))]
    return sorted(found, key=lambda path: path.parts)


def names_for(paths: Sequence[Path]) -> list[str]:
    """File names without their suffix; where two agree, as much more as tells them apart."""
    names = [path.stem for path in paths]
    for keep_suffix in (False, True):
        counts = Counter(names)
        if len(counts) == len(paths):
            return names
        root = os.path.commonpath([path.parent for path in paths])
        for i, path in enumerate(paths):
            if counts[names[i]] > 1:
                longer = path if keep_suffix else path.with_suffix("")
                names[i] = longer.relative_to(root).as_posix()
    for name, count in Counter(names).items():
        if count > 1:
            raise XaikitError(f"The image {name} is listed twice.")
    return names


def split(reference: str | Path) -> tuple[list[str], str, str]:
    """The folders from the inside out, the stem and the suffix, however the path was written."""
    *folders, name = re.split(r"[\\/]+", unicodedata.normalize("NFC", str(reference)))
    stem, suffix = os.path.splitext(name)
    if suffix.lower() not in SUFFIXES:
        stem, suffix = name, ""
    return folders[::-1], stem, suffix.lower()


def match(references: Iterable[str], paths: Sequence[Path]) -> dict[Path, str]:
    """The reference to each image that has one: of those with its name, the closest."""

    def loosely(stem: str) -> str:  # spreadsheets drop leading zeros, and Windows ignores case
        return stem.lstrip("0") if stem.isdecimal() else stem.casefold()

    def closest(options: list[tuple], problem: str) -> tuple:
        best, *rest = sorted(options, reverse=True)
        if rest and rest[0][0] == best[0]:
            raise XaikitError(f"{problem} {rest[0][1]} and {best[1]}. Make the names distinct.")
        return best

    namesakes, claims = defaultdict(list), defaultdict(list)
    for path in paths:
        namesakes[loosely(split(path.name)[1])].append(path)
    for reference in references:
        folders, stem, suffix = split(reference)
        options = []
        for path in namesakes.get(loosely(stem), ()):
            its_folders, its_stem, its_suffix = split(path)
            shared = len(os.path.commonprefix([folders, its_folders]))
            options.append(((stem == its_stem, shared, suffix == its_suffix), path))
        if options:
            likeness, path = closest(options, f"The annotation of {reference!r} fits both")
            claims[path].append((likeness, reference))
    return {path: closest(all_, f"{path} is annotated as both")[1] for path, all_ in claims.items()}
