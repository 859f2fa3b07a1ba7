"""Ready-made models: the bundled shapes networks, and timm's."""

from importlib.resources import files
from typing import Any

from safetensors.torch import load
from torch import nn

from xaikit.core.errors import XaikitError, unknown
from xaikit.core.randomness import global_seed
from xaikit.model.wrapper import Model, wrap_model
from xaikit.shapes import CLASSES, SIDE, shapes_network

BUNDLED = ("shapes", "shapes_shortcut")
COURSE = ("resnet18", "densenet121")  # what the lessons download


def load_model(name: str = "shapes", **options: Any) -> Model:
    """A trained model in eval mode. `options` are those of `wrap_model`.

    "shapes" and "shapes_shortcut" are bundled. Any other name is timm's, and is downloaded once.
    A name without a tag, such as "resnet18", means the `tv_in1k` weights where timm has them.
    """
    net: nn.Module
    known: dict[str, Any] = {"name": name}
    with global_seed(0):  # building a network draws random weights
        if name in BUNDLED:
            net = shapes_network()
            net.load_state_dict(load((files("xaikit.data") / f"{name}.safetensors").read_bytes()))
            known |= {"mean": 0.5, "std": 0.25, "classes": CLASSES, "size": SIDE}
        else:
            import timm

            identifier, weights = download(name)
            net = timm.create_model(identifier, True, pretrained_cfg_overlay={"file": weights})
    return wrap_model(net.eval(), **(known | options))


def timm_name(name: str) -> str:
    """timm's name for a pretrained model."""
    import timm

    available = timm.list_pretrained()
    identifier = f"{name}.tv_in1k" if f"{name}.tv_in1k" in available else name
    architectures = {full.split(".")[0] for full in available}
    if identifier not in available and identifier not in architectures:
        raise XaikitError(unknown("model", name, [*BUNDLED, *architectures, *available]))
    return identifier


def download(name: str) -> tuple[str, str]:
    """The model's full timm name and its weights file, which is fetched unless it is cached."""
    import huggingface_hub as hub
    import timm

    identifier = timm_name(name)
    config: Any = timm.get_pretrained_cfg(identifier)
    place = (config.hf_hub_id or f"timm/{identifier}", "model.safetensors")
    if isinstance(cached := hub.try_to_load_from_cache(*place), str):
        return identifier, cached
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(*place), timeout=5)  # one try; the download retries
        return identifier, hub.hf_hub_download(*place)
    except Exception as error:  # the hub's client has no one class for "cannot be reached"
        raise XaikitError(
            f"The weights of {name} are not cached, and huggingface.co did not supply them "
            f"({type(error).__name__}). Run `xaikit download {name}` where there is a network, "
            'or use the bundled model: load_model("shapes").'
        ) from error
