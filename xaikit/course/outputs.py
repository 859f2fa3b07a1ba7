"""A code cell's outputs as HTML for a page without a kernel, where widgets stand still."""

import base64
import io
from html import escape
from typing import Any

from nbconvert.filters import strip_ansi
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from nbformat import NotebookNode, from_dict
from PIL import Image

from xaikit.course.markup import markdown

VIEW = "application/vnd.jupyter.widget-view+json"
STATE = "application/vnd.jupyter.widget-state+json"


def outputs_as_html(outputs: list, notebook: NotebookNode) -> list[str]:
    """Progress bars and warnings, which name the files of this machine, are left out."""
    kept = [output for output in outputs if output.get("name") != "stderr"]
    cell, _ = CoalesceStreamsPreprocessor().preprocess_cell(from_dict({"outputs": kept}), {}, 0)
    return [html for output in cell.outputs if (html := _output(output, notebook))]


def _output(output: NotebookNode, notebook: NotebookNode) -> str:
    data = output.get("data", {})
    if VIEW in data:
        if html := _widget(data[VIEW]["model_id"], notebook):
            return f'<div class="still">{html}</div>'
        data = {kind: value for kind, value in data.items() if kind.startswith("image/")}
    for kind in ("image/png", "image/jpeg"):
        if kind in data:
            width = output.metadata.get(kind, {}).get("width")
            size = f' class="sized" style="--width: {width}px"' if width else ""
            return f'<img alt="Figure"{size} src="{_source(kind, data[kind].strip())}">'
    if html := data.get("text/html") or data.get("image/svg+xml"):
        return html
    if text := data.get("text/markdown") or data.get("text/latex"):
        return markdown(text)
    if output.output_type == "error":
        return f"<pre>{escape(output.ename)}: {escape(output.evalue)}</pre>"
    text = strip_ansi(output.get("text") or data.get("text/plain", "")).rstrip()
    return text and f"<pre>{escape(text)}</pre>"


def webp(picture: Image.Image, quality: int) -> str:
    """The picture as an address that holds it."""
    picture.save(buffer := io.BytesIO(), "webp", quality=quality)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _source(kind: str, data: str) -> str:
    """Large pictures are mostly photos, which take a fraction of the room as WebP."""
    if kind in ("image/png", "image/jpeg") and len(data) > 100_000:
        picture = Image.open(io.BytesIO(base64.b64decode(data)))
        if max(picture.size) < 2**14:  # WebP's limit
            return webp(picture, quality=90)
    return f"data:{kind};base64,{data}"


def _widget(key: str, notebook: NotebookNode) -> str:
    """A widget as the kernel left it: its pictures, its numbers and where its controls stood."""
    models = notebook.metadata.widgets[STATE]["state"]

    def model(reference: str) -> Any:
        return models[reference.removeprefix("IPY_MODEL_")]

    kind, state = model(key)["model_name"], model(key)["state"]
    layout, children = model(state["layout"])["state"], state.get("children", [])
    is_progress = any("Progress" in model(part)["model_name"] for part in [key, *children])
    is_hidden = layout.get("display") == "none" or layout.get("visibility") == "hidden"
    if is_progress or is_hidden or "xk-not-exported" in state["_dom_classes"]:
        return ""
    if children:
        named = state.get("_titles") or dict(enumerate(state.get("titles", [])))  # 7, then 8
        titles = {int(index): escape(title) for index, title in named.items() if title}
        parts = [_widget(child, notebook) for child in children]
        parts = [f"<b>{titles[i]}</b>{p}" if p and i in titles else p for i, p in enumerate(parts)]
        html = parts[state.get("selected_index") or 0] if kind == "TabModel" else "".join(parts)
        width = layout.get("max_width")
        size = f' sized" style="--width: {escape(width)}' if width else ""
        live = f' data-live="{key.removeprefix("IPY_MODEL_")}"' * ("xk" in state["_dom_classes"])
        return html and f'<div class="{kind.removesuffix("Model")}{size}"{live}>{html}</div>'
    if kind == "OutputModel":
        return "".join(outputs_as_html(state["outputs"], notebook))
    if kind == "ImageModel":
        source = _source(f"image/{state['format']}", model(key)["buffers"][0]["data"])
        return f'<img alt="Still picture of a widget" src="{source}">'
    if kind in ("HTMLModel", "HTMLMathModel"):
        return state["value"]
    if kind == "LabelModel":
        return f"<span>{escape(state['value'])}</span>"
    return _control(state)


def _control(state: dict) -> str:
    value, index = state.get("value"), state.get("index")
    if index is not None:
        chosen = [index] if isinstance(index, int) else index
        value = ", ".join(state["_options_labels"][i] for i in chosen)
    if value in (None, "", []) or state["_model_name"] == "PasswordModel":
        return ""
    if isinstance(value, bool):
        value = "on" if value else "off"
    text = f"{value:g}" if isinstance(value, float) else str(value)
    label = escape(state.get("description", ""))
    return f'<span class="control">{label} <b>{escape(text)}</b></span>'
