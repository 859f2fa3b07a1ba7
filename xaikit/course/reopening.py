"""Opening a saved notebook whose widgets ended with their kernel."""

import re
from collections.abc import Collection
from typing import Any

from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from nbformat import NotebookNode
from nbformat.v4 import new_output

from xaikit.course.outputs import VIEW

ADVICE = "Saved from an earlier run. To carry on, choose Run ▸ Run All Cells."
NOTE = {"text/plain": ADVICE, "text/html": f"<p><i>{ADVICE}</i></p>"}


class Contents(AsyncLargeFileManager):
    """Jupyter's access to files. It changes what the browser is sent, and not the file."""

    async def get(self, path: str, *arguments: Any, **options: Any) -> dict:  # type: ignore[override]
        model = await super().get(path, *arguments, **options)
        if model["type"] == "notebook" and model["content"]:
            replace_ended_widgets(model["content"], await self._running_widgets(model["path"]))
        return model

    async def _running_widgets(self, path: str) -> Collection[str]:
        """After a mere reload of the page, the notebook's kernel still has them."""
        server: Any = self.parent
        for session in await server.session_manager.list_sessions():
            if session["path"] == path:
                client = server.kernel_manager.get_kernel(session["kernel"]["id"]).client()
                try:
                    return (await client.comm_info(reply=True, timeout=2))["content"]["comms"]
                except TimeoutError:  # it is busy
                    return ()
                finally:
                    client.stop_channels()
        return ()


def replace_ended_widgets(notebook: NotebookNode, running: Collection[str] = ()) -> None:
    """Turn ended widgets into their pictures, and say what to do where a student would go on."""
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        views = [output for output in outputs if VIEW in output.get("data", {})]
        needs_note = bool(outputs) and not running and "exercise" in cell.metadata.get("tags", [])
        for output in views:
            if output.data[VIEW]["model_id"] in running:
                continue
            del output.data[VIEW]
            is_picture = set(output.data) > {"text/plain"}
            if not is_picture:
                outputs.remove(output)
            # A control's text is its constructor's call. A progress bar's is not, nor is it missed.
            needs_note |= is_picture or bool(re.match(r"\w+\(", output.data.get("text/plain", "")))
        if needs_note and not any(output.get("data") == NOTE for output in outputs):
            outputs.append(new_output("display_data", NOTE))
