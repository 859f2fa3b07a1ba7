"""A run's folder: scores saved batch by batch, and the files that are made of them."""

import errno
import io
import json
import sqlite3
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_digest

from xaikit.core.errors import XaikitError
from xaikit.evaluation.plan import Scored

FORMAT = 2  # of scores.parquet. Version 1 lacks the columns label, prediction and target.
PROGRESS = "xaikit-progress.sqlite"
OUTPUTS = ("scores.parquet", "scores.csv", "settings.json", "report.html")
FULL = "If the disk is full, make room and run the same again: it resumes."
ELSEWHERE = "Choose another output folder, or delete this one."
TABLES = """
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS runs (identity TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS images (name TEXT PRIMARY KEY, digest TEXT, scores BLOB);
CREATE TABLE IF NOT EXISTS files (checksum BLOB);
COMMIT;
"""


class Store:
    """The scores so far, by image. SQLite makes each save all or nothing."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder, self.database = folder, database

    def claim(self, identity: dict[str, Any]) -> None:
        """Make sure that whatever the folder holds is this very run's, and is undamaged."""
        if self.database.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
            raise _damaged(self.folder)
        if not self.digests():
            _refuse_to_overwrite(self.folder)
            self.database.execute("DELETE FROM runs")
            return self.accept(identity)
        known = self.database.execute("SELECT identity FROM runs ORDER BY rowid").fetchall()
        try:
            if "protocol" not in json.loads(known[0][0]):
                raise self.refusal("an earlier version of xaikit made them")
            gaps = [list(_differences(json.loads(text), identity)) for (text,) in known]
            if all(gaps):
                raise self.refusal("; ".join(gaps[0][:3]))
        except (json.JSONDecodeError, UnicodeError, TypeError, IndexError) as error:
            raise _damaged(self.folder) from error
        self.scores()  # which checks each of them
        if not self._may_replace(file := self.folder / "scores.parquet"):
            raise XaikitError(f"{file} has changed since the run wrote it. Move or delete it.")

    def accept(self, identity: dict[str, Any]) -> None:
        with self.database:
            self.database.execute("INSERT OR IGNORE INTO runs VALUES (?)", [json.dumps(identity)])

    def refusal(self, reason: str) -> XaikitError:
        return XaikitError(f"{self.folder} holds the scores of another run: {reason}. {ELSEWHERE}")

    def digests(self) -> dict[str, str]:
        """The finished images, each with the hash of what it was when it was scored."""
        return dict(self.database.execute("SELECT name, digest FROM images"))

    def save(self, digests: dict[str, str], scores: dict[str, Scored]) -> None:
        """Keep one batch. SQLite has no checksums, so each image's scores start with their own."""
        rows = []
        for name, (values, *about) in scores.items():
            content = json.dumps([values.tolist(), *about]).encode()
            rows.append((name, digests[name], _checksum(name, digests[name], content) + content))
        with self.database:
            self.database.executemany("INSERT INTO images VALUES (?, ?, ?)", rows)

    def scores(self) -> dict[str, Scored]:
        found = {}
        for name, digest, saved in self.database.execute("SELECT name, digest, scores FROM images"):
            if not isinstance(saved, bytes) or saved[:8] != _checksum(name, digest, saved[8:]):
                raise _damaged(self.folder)
            values, *about = json.loads(saved[8:])
            found[name] = Scored(np.array(values), *about)
        return found

    def write_scores(self, scores: pd.DataFrame) -> None:
        plain = pd.DataFrame(dict(scores.items()))  # a copy, without attrs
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
        """A file is either whole or absent. One that the user has edited stays as it is."""
        wanted, draft = self.folder / name, self.folder / f".xaikit-draft-{name}"
        others = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2))
        file = wanted if self._may_replace(wanted) else next(filter(self._may_replace, others))
        if file != wanted:
            warnings.warn(f"{wanted} was edited, so the new one is {file.name}.", stacklevel=2)
        with self.database:
            self.database.execute("INSERT INTO files VALUES (?)", [xxh3_64_digest(content)])
        try:
            draft.write_bytes(content)
            return draft.replace(file)
        except OSError as error:
            raise _cannot_write(file, error) from error
        finally:
            draft.unlink(missing_ok=True)

    def _may_replace(self, file: Path) -> bool:
        """Whether the file is absent, or is just as this run wrote it."""
        written = self.database.execute("SELECT checksum FROM files").fetchall()
        return not file.exists() or (xxh3_64_digest(file.read_bytes()),) in written


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """The folder's store, locked against other runs until the block or the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # SQLite would not say why it cannot write
    except OSError as error:
        raise _cannot_write(folder, error) from error
    if not (file := folder / PROGRESS).exists():
        _refuse_to_overwrite(folder)
    try:
        with closing(sqlite3.connect(file, timeout=1)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            database.executescript(f"{TABLES} PRAGMA locking_mode = EXCLUSIVE; {TABLES}")
            yield Store(folder, database)
    except sqlite3.Error as error:
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:  # the rest of it is a subtype
            case sqlite3.SQLITE_BUSY:
                raise XaikitError(f"Another run is writing to {folder} now.") from error
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB | sqlite3.SQLITE_ERROR:
                raise _damaged(folder) from error
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                raise XaikitError(f"Cannot save to {file}: {error}. {FULL}") from error
        raise XaikitError(f"Cannot save to {file}: {error}.") from error


def _checksum(name: str, digest: str, content: bytes) -> bytes:
    return xxh3_64_digest(ascii((name, digest)).encode() + content)


def _damaged(folder: Path) -> XaikitError:
    return XaikitError(f"{folder / PROGRESS} is damaged. Its scores cannot be trusted. {ELSEWHERE}")


def _cannot_write(place: Path, error: OSError) -> XaikitError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    cause = f"Cannot write to {place}: {error.strerror}."
    return XaikitError(f"{cause} {FULL}" if is_full else cause)


def _refuse_to_overwrite(folder: Path) -> None:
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
