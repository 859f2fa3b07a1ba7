"""A run's folder: scores saved batch by batch, and the files that are made of them."""

import io
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from xaikit.core.errors import XaikitError

FORMAT = 1
PROGRESS = "xaikit-progress.sqlite"
OUTPUTS = ("scores.parquet", "scores.csv", "settings.json", "report.html")
FULL = "If the disk is full, make room and run the same again: it resumes."
TABLES = """
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS runs (identity TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS images (name TEXT PRIMARY KEY, digest TEXT, scores BLOB);
COMMIT;
"""


class Store:
    """The scores so far, by image. SQLite makes each save all or nothing."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder, self.database = folder, database

    def claim(self, identity: dict[str, Any]) -> None:
        """Make sure that whatever the folder holds is this very run's."""
        if not self.digests():
            _refuse_strangers(self.folder)
            self.database.execute("DELETE FROM runs")
            return self.accept(identity)
        known = self.database.execute("SELECT identity FROM runs ORDER BY rowid")
        gaps = [list(_differences(json.loads(text), identity)) for (text,) in known]
        if all(gaps):
            raise self.refusal("; ".join(gaps[0][:3]))

    def accept(self, identity: dict[str, Any]) -> None:
        with self.database:
            self.database.execute("INSERT OR IGNORE INTO runs VALUES (?)", [json.dumps(identity)])

    def refusal(self, reason: str) -> XaikitError:
        return XaikitError(
            f"{self.folder} holds the scores of another run: {reason}. "
            "Choose another output folder, or delete this one."
        )

    def digests(self) -> dict[str, str]:
        """The finished images, each with the hash of what it was when it was scored."""
        return dict(self.database.execute("SELECT name, digest FROM images"))

    def save(self, digests: dict[str, str], scores: dict[str, np.ndarray]) -> None:
        """Keep one batch."""
        rows = [(name, digests[name], x.astype("<f8").tobytes()) for name, x in scores.items()]
        with self.database:
            self.database.executemany("INSERT INTO images VALUES (?, ?, ?)", rows)

    def scores(self) -> dict[str, np.ndarray]:
        rows = self.database.execute("SELECT name, scores FROM images")
        return {name: np.frombuffer(values, "<f8") for name, values in rows}

    def write_scores(self, scores: pd.DataFrame) -> None:
        plain = pd.DataFrame(dict(scores.items()))
        about = {"xaikit.format": str(FORMAT), "xaikit.attrs": json.dumps(scores.attrs)}
        parquet = io.BytesIO()
        pq.write_table(pa.Table.from_pandas(plain).replace_schema_metadata(about), parquet)
        self.write("scores.parquet", parquet.getvalue())
        for column in plain.columns.drop("value"):  # or a spreadsheet would run it as a formula
            plain[column] = plain[column].str.replace(r"^(\s*[-=+@])", r"'\1", regex=True)
        csv = plain.to_csv(index=False, lineterminator="\r\n")
        self.write("scores.csv", csv.encode("utf-8-sig"))
        settings = json.dumps(scores.attrs["settings"], indent=2, ensure_ascii=False)
        self.write("settings.json", f"{settings}\n".encode())

    def write(self, name: str, content: bytes) -> Path:
        """A file is either whole or absent."""
        draft = self.folder / f".xaikit-draft-{name}"
        try:
            draft.write_bytes(content)
            return draft.replace(self.folder / name)
        except OSError as error:
            raise XaikitError(f"Cannot write {self.folder / name}: {error}. {FULL}") from error
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """The folder's store, locked against other runs until the block or the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / PROGRESS).exists():
        _refuse_strangers(folder)
    try:
        with closing(sqlite3.connect(folder / PROGRESS, timeout=1)) as database:
            database.executescript(f"{TABLES} PRAGMA locking_mode = EXCLUSIVE; {TABLES}")
            yield Store(folder, database)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            raise XaikitError(f"Another run is writing to {folder} now.") from error
        raise XaikitError(f"Cannot save to {folder / PROGRESS}: {error}. {FULL}") from error


def _refuse_strangers(folder: Path) -> None:
    for file in (folder / name for name in OUTPUTS):
        if file.exists():
            raise XaikitError(f"{file} exists, and would be overwritten. Choose another folder.")


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new):
        for key in old:
            yield from _differences(old[key], new[key], f"{path} {key}".strip())
    elif json.dumps(old) != json.dumps(new):
        was, now = (list(x) if isinstance(x, dict) else x for x in (old, new))
        yield f"{path} was {was!r:.120}, and is now {now!r:.120}"


def load_scores(path: str | Path = "xaikit-report") -> pd.DataFrame:
    """The scores in a run's folder, or in its scores.parquet, as `evaluate` returns them."""
    path = Path(path).expanduser()
    file = path / "scores.parquet" if path.is_dir() else path
    if not file.exists():
        hint = " The run is unfinished: run it again." if (path / PROGRESS).exists() else ""
        raise XaikitError(f"There is no {file}.{hint}")
    try:
        with pq.ParquetFile(file) as source:
            about = source.schema_arrow.metadata or {}
            version = int(about[b"xaikit.format"])
            if version <= FORMAT:
                scores = source.read().to_pandas()
                scores.attrs = json.loads(about[b"xaikit.attrs"])
                return scores
    except (KeyError, ValueError, OSError) as error:
        raise XaikitError(f"{file} is damaged, or is not the scores.parquet of a run.") from error
    raise XaikitError(
        f"{file} has format {version}, and this xaikit reads up to {FORMAT}. Upgrade xaikit."
    )
