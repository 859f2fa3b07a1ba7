"""Finding a model's class from an index, a name or an ImageNet synset."""

from collections import defaultdict
from functools import cache, cached_property

from xaikit.core.errors import Remedy, XaikitError, unknown

REMEDIES = (
    Remedy("Name the model's classes", "wrap_model", "classes", ["first", "second"]),
    Remedy("Or map the labels", "load_samples", "label_map", {"yours": "theirs"}),
    Remedy("Or explain what the model predicts", "evaluate", "target", "prediction"),
)


@cache
def imagenet_classes() -> list[tuple[str, str]]:
    """The synset and the comma-separated names of each of ImageNet's 1,000 classes."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return [(synset, info.label_name_to_description(synset)) for synset in info.label_names()]


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class Classes:
    """The classes of one model. A model with 1,000 unnamed classes is taken for ImageNet's."""

    def __init__(self, count: int, names: list[str] | None) -> None:
        if names is not None and len(names) != count:
            raise XaikitError(f"The model has {count} classes, but {len(names)} names were given.")
        self.count, self._given = count, names

    @cached_property
    def names(self) -> list[str] | None:
        if self._given is None and self.count == 1000:
            return [names for _, names in imagenet_classes()]
        return self._given

    @cached_property
    def _indices(self) -> dict[str, list[int]]:
        """A full name wins over a first name, and that over a synonym."""
        full, first, synonyms = defaultdict(list), defaultdict(list), defaultdict(list)
        for index, name in enumerate(self.names or []):
            full[_plain(name)].append(index)
            first_name, *others = name.split(",")
            first[_plain(first_name)].append(index)
            for other in others:
                synonyms[_plain(other)].append(index)
        for index, (synset, names) in enumerate(imagenet_classes() if self.count == 1000 else []):
            if self.name(index) == names.split(",")[0]:
                full[synset] = [index]
        return {**synonyms, **first, **full}

    def name(self, index: int) -> str:
        return self.names[index].split(",")[0] if self.names else f"class {index}"

    def find(self, label: int | str) -> list[int]:
        """The indices of the classes that the label may mean."""
        if isinstance(label, str) and (_plain(label) in self._indices or not label.isdecimal()):
            return self._indices.get(_plain(label), [])
        return [int(label)] if 0 <= int(label) < self.count else []

    def same(self, index: int, name: str) -> int:
        """This model's index for what another calls by that index and name. The name decides."""
        found = self.find(name) if self._given else []
        return found[0] if found and index not in found else self.index(index)

    def index(self, label: int | str) -> int:
        if len(found := self.find(label)) == 1:
            return found[0]
        if found:
            raise XaikitError(f"{label!r} names the classes {found}. Give the index you mean.")
        if isinstance(label, str) and self.names:
            problem = unknown("class", label, map(self.name, range(self.count)))
        else:
            problem = f"The model has classes 0 to {self.count - 1}, and none is {label!r}."
        raise XaikitError(problem, *REMEDIES)
