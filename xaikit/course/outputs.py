"""A code cell's outputs as HTML for a page without a kernel, where widgets stand still."""

from html import escape
from typing import Any

from nbconvert.filters import strip_ansi
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from nbformat import NotebookNode, from_dict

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
            return f'<img alt="Figure"{size} src="data:{kind};base64,{data[kind].strip()}">'
    if html := data.get("text/html") or data.get("image/svg+xml"):
        return html
    if text := data.get("text/markdown") or data.get("text/latex"):
        return markdown(text)
    if output.output_type == "error":
        return f"<pre>{escape(output.ename)}: {escape(output.evalue)}</pre>"
    text = strip_ansi(output.get("text") or data.get("text/plain", "")).rstrip()
    return text and f"<pre>{escape(text)}</pre>"


def _widget(key: str, notebook: NotebookNode) -> str:
    """A widget as the kernel left it: its pictures, its numbers and where its controls stood."""
    models = notebook.metadata.widgets[STATE]["state"]

    def model(reference: str) -> Any:
        return models[reference.removeprefix("IPY_MODEL_")]

    kind, state = model(key)["model_name"], model(key)["state"]
    layout, children = model(state["layout"])["state"], state.get("children", [])
    is_progress = any("Progress" in model(part)["model_name"] for part in [key, *children])
    if is_progress or layout.get("display") == "none" or layout.get("visibility") == "hidden":
        return ""
    if children:
        titles = [escape(title) for title in state.get("titles", [])] or [""] * len(children)
        parts = [_widget(child, notebook) for child in children]
        html = "".join(f"<b>{t}</b>{p}" if t else p for t, p in zip(titles, parts, strict=False))
        width = layout.get("max_width")
        size = f' sized" style="--width: {escape(width)}' if width else ""
        return html and f'<div class="{kind.removesuffix("Model")}{size}">{html}</div>'
    if kind == "OutputModel":
        return "".join(outputs_as_html(state["outputs"], notebook))
    if kind == "ImageModel":
        source = f"data:image/{state['format']};base64,{model(key)['buffers'][0]['data']}"
        return f'<img alt="Still picture of a widget" src="{source}">'
    if kind in ("HTMLModel", "HTMLMathModel"):
        return state["value"]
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
