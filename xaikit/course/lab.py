"""Copying the course to a working folder, and opening it."""

import contextlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path


def copy_lessons(folder: Path) -> list[str]:
    """Copy the notebooks that the folder lacks, and return their names."""
    folder.mkdir(parents=True, exist_ok=True)
    copied = []
    for lesson in sorted(Path(str(files("xaikit.notebooks"))).glob("*.ipynb")):
        with contextlib.suppress(FileExistsError), open(folder / lesson.name, "xb") as copy:
            copy.write(lesson.read_bytes())
            copied.append(lesson.name)
    return copied


def start_lab(folder: Path, options: Sequence[str] = ()) -> None:
    """Run JupyterLab in the folder until it is stopped. It makes its own login token."""
    from jupyterlab.labapp import main

    start = "--LabApp.default_url=/lab/tree/00_contents.ipynb"
    # The default of 10 MB would drop a phone's photo, uploaded in the workbench, in silence.
    uploads = '--ServerApp.tornado_settings={"websocket_max_message_size": 268435456}'
    root = "--ServerApp.allow_root=True"  # the only user in many containers
    main([f"--ServerApp.root_dir={folder.resolve()}", start, uploads, root, *options])
