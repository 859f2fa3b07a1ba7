"""`explore`: one image at a time, with every choice under a control."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import ipywidgets as widgets
from torch import nn

from xaikit.core.errors import NotApplicable, XaikitError, unknown
from xaikit.core.isolation import standard_modes
from xaikit.core.maps import image_size
from xaikit.core.methods import Method, Range, applicable
from xaikit.evaluation.batch import as_model_sees, as_samples, working_copy_for
from xaikit.evaluation.explanation import Explanation, explain
from xaikit.evaluation.reading import read_batch
from xaikit.evaluation.registry import EXPLAINERS, resolve_all
from xaikit.evaluation.scoring import score
from xaikit.explainers.features import last_stage
from xaikit.explainers.needs import input_gradient, layer_gradient
from xaikit.explainers.sources import sources_in
from xaikit.graph.folding import fold_batch_norms
from xaikit.graph.nodes import clone
from xaikit.graph.trace import layers_of
from xaikit.model.canonization import canonize
from xaikit.model.working import WorkingCopy
from xaikit.samples.loading import load_samples
from xaikit.shapes import CLASSES, make_shapes
from xaikit.widgets.board import CURVES, Board
from xaikit.widgets.live import Live, by_label, control, output_text, panel_title

ROWS = (
    ("image", "class", "explainer"),
    ("threshold", "fill", "complement", "canonized"),
    ("settings",),
)
CONTROLS = [name for row in ROWS for name in row]
UNSET = ""  # stands for None, with which a dropdown would show nothing


def explore(
    model: nn.Module,
    samples: Any = None,
    explainers: Any = None,
    controls: Sequence[str] | None = None,
) -> "Explorer":
    """Live controls over a model's explanations of some samples, by default the bundled ones.

    explainers: those on offer, by default all that apply to the model, Grad-CAM first.
    controls: those on show, out of image, class, explainer, threshold, fill, complement,
        canonized and settings. By default all, but canonized only if a BatchNorm can be folded.

    The widget works on the model as it is now. Call `explore` again after changing its weights.
    """
    if samples is None:
        is_shapes = getattr(model, "classes", None) == list(CLASSES)
        samples = make_shapes(12) if is_shapes else load_samples()
    controls = [controls] if isinstance(controls, str) else controls
    for name in set(controls or []) - set(CONTROLS):
        raise XaikitError(unknown("control", name, CONTROLS))
    return Explorer(model, as_samples(samples), explainers, controls)


class Explorer(Live):
    """Whatever has been computed is kept, so going back to it costs nothing."""

    @standard_modes()
    def __init__(
        self, model: nn.Module, samples: Any, explainers: Any, shown: Sequence[str] | None
    ) -> None:
        self.samples, self.model = samples, working_copy_for(model, samples)
        image_size(self.model.example)
        if explainers is None:
            explainers = applicable([EXPLAINERS["grad_cam"], *EXPLAINERS.values()], self.model)
        shown = shown or [x for x in CONTROLS if x != "canonized" or _can_fold(self.model)]
        self.methods = {m.name: m for m in resolve_all(explainers, "explainer", samples.names)}
        self._layers = lru_cache(partial(_grid_layers, self.model))
        self.settings = {
            name: self._setting_controls(method) if "settings" in shown else {}
            for name, method in self.methods.items()
        }
        self._classes = lru_cache(256)(self._list_classes)
        self._explanation = lru_cache(64)(self._explain)
        self._view = lru_cache(64)(self._compute_view)
        self._canonized = lru_cache(1)(self._canonize)

        offered = {label: m.name for label, m in by_label([*self.methods.values()]).items()}
        self._labels = {name: label for label, name in offered.items()}
        controls = {
            "image": control("image", samples.names),
            "class": control("class", self._classes(samples.names[0])),
            "explainer": control("explainer", offered),
            "threshold": control("threshold", (0.0, 0.99, 0.01), 0.5),
            "fill": control("fill", ["black", "mean", "blur"]),
            "complement": control("complement", False),
            "canonized": control("canonized", False),
        }
        controls["class"].layout.width = "330px"
        controls["explainer"].layout = {"width": "auto", "min_width": "290px"}
        controls["fill"].layout.width = "150px"
        self.setting_bar = widgets.HBox(layout={"height": "36px", "width": "100%"})
        parts = controls | {"settings": self.setting_bar}
        rows = [[parts[name] for name in row if name in shown] for row in ROWS]
        if len(shown) <= 3:
            rows = [sum(rows, [])]
        rows = [row for row in rows if row]
        super().__init__(self._draw, controls, rows, actions={"image": self._offer_classes})
        # The classes on offer differ from image to image, so a page has no one list of them.
        self.limit_export(threshold=[step / 20 for step in range(20)], **{"class": []})

    def _draw(self, image: str, explainer: str, threshold: float, **values: Any) -> tuple:
        settings = self.settings[explainer]
        self.setting_bar.children = tuple(settings.values())
        chosen = tuple((k, None if x.value == UNSET else x.value) for k, x in settings.items())
        key = (image, values["class"], explainer, chosen, values["canonized"])
        board, heatmap, mask, readings = self._view(key, values["fill"], values["complement"])
        overlaps = {name: curve[0](heatmap, mask, threshold) for name, curve in CURVES.items()}
        return board.at(threshold), overlaps | readings

    def _offer_classes(self) -> None:
        options = self._classes(self.controls["image"].value)
        self.controls["class"].options = list(options.items())
        self.controls["class"].index = 0

    @standard_modes()
    def _list_classes(self, image: str) -> dict[str, Any]:
        """The classes annotated in the image, then the five likeliest, with their probability."""
        sample, classes = self.samples[image], self.model.labels
        images = read_batch(sample, [self.model]).images(self.model)
        probabilities = self.model.confidences(images)[0]
        item = next(sample.items())
        labels = [item.label, *(annotation.label for annotation in item.objects)]
        named = [as_model_sees(label, self.model, sample.classes) for label in labels]
        annotated = [index for x in named if x is not None for index in classes.find(x)]
        likeliest = probabilities.argsort(descending=True)[:5].tolist()
        targets = {index: index for index in annotated + likeliest}
        if not annotated:
            # "prediction" is compared with the labelled objects, whatever their class.
            targets[likeliest[0]] = "prediction"
        texts = {i: output_text(self.model, float(probabilities[i])) for i in targets}
        return {f"{classes.name(i)} ({texts[i]})": targets[i] for i in targets}

    def _canonize(self) -> nn.Module:
        return working_copy_for(canonize(self.model, self.model.example), self.samples)

    def _explain(
        self, image: str, target: Any, explainer: str, settings: tuple, canonized: bool
    ) -> Explanation:
        model = self._canonized() if canonized else self.model
        method = self.methods[explainer].using(**dict(settings))
        return explain(model, self.samples[image], method, target)

    def _compute_view(self, key: tuple, fill: Any, complement: bool) -> tuple:
        explanation = self._explanation(*key)
        heatmap, mask = explanation.heatmap()[0], explanation.masks[0]
        shown = explanation.explanation_map(fill, complement)[0]
        # There is room for two lines, so a contrast stands above the photo.
        photo = "Truth blue, region yellow"
        if explanation.against is not None:
            photo = explanation.captions[0]
        label = self._labels[explanation.explainer.name]
        for name, value in key[3]:  # a setting in the name may since have been moved
            label = re.sub(rf"(?<=[( ]){name}=[^,)]*", f"{name}={value!r}", label)
        label = panel_title(label, explanation, with_contrast=False)
        titles = [photo, label, "Highlighted part hidden" if complement else "Explanation map"]
        readings = {
            "Pixel energy": score(explanation, "pixel_energy"),
            "Pointing game": score(explanation, "pointing_game"),
            "Rank accuracy": score(explanation, "rank_accuracy"),
            "Drop, %": score(explanation, "average_drop", fill=fill, complement=complement),
        }
        return Board(explanation.images[0], mask, heatmap, shown, titles), heatmap, mask, readings

    def _setting_controls(self, method: Method) -> dict[str, widgets.Widget]:
        """A control for each setting that declares its range or choices."""
        controls = {}
        for name, value in method.settings.items():
            domain = method.domain(name)
            if name == "block" and method.blocks:
                blocks = method.blocks(self.model) if _works(method.blocks, self.model) else []
                numbers = {str(i): i for i in [*range(len(blocks)), value] if i is not None}
                controls[name] = control(name, {"all": UNSET} | numbers, value)
            elif isinstance(domain, Range) and value is None:
                sizes = {str(2**n): 2**n for n in range(2, 8) if 2**n <= min(self.model.shape[1:])}
                controls[name] = control(name, {"auto": UNSET} | sizes)
            elif isinstance(domain, Range) and isinstance(value, float) and 0 < value < 1e-3:
                controls[name] = control(name, sorted({value, 1e-4, 1e-2, 0.1, 1.0}), value)
            elif isinstance(domain, Range) and isinstance(value, int | float):
                step = 1 if isinstance(value, int) else 0.01
                controls[name] = control(name, (domain.low, max(domain.high, value), step), value)
                controls[name].continuous_update = False  # each value costs a new explanation
            elif isinstance(domain, tuple) and isinstance(value, str | bool):
                controls[name] = control(name, list(domain), value)
            elif name == "layer" and method.reads_layer:
                names = self._layers(method.settings.get("layout"), layer_gradient in method.needs)
                has_default = not value or _works(last_stage, self.model)
                layers: dict = {"last stage": UNSET} if has_default else {}
                layers |= {str(key): key for key in [*names, value] if key}
                controls[name] = control(name, layers, value)
        for setting in controls.values():
            setting.layout.flex = "0 1 auto"
            self.watch(setting)
        return controls


def _works(function: Callable, *arguments: Any) -> bool:
    try:
        function(*arguments)
    except XaikitError:
        return False
    return True


def _can_fold(model: WorkingCopy) -> bool:
    try:
        return any(fold != "left" for _, fold, *_ in fold_batch_norms(clone(model.graph)))
    except NotApplicable:
        return False


def _grid_layers(model: WorkingCopy, layout: str | None, needs_gradient: bool) -> list[str]:
    """The outer layers and the numbered blocks, where a class activation map can be made."""
    is_outer = re.compile(r"[^.]*(\.[^.]*)?|\D*\d+").fullmatch
    names, shape = filter(is_outer, layers_of(model.net)), model.example.shape[1:]
    grids = [name for name in names if _works(sources_in, model, shape, name, layout)]
    if needs_gradient and not _works(input_gradient, model):  # it is cut off on the way
        return [name for name in grids if _works(layer_gradient, model, name, layout)]
    return grids
