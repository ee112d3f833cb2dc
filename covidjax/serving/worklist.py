"""The viewer's list of cases, which a background thread scores in order."""

import dataclasses
import io
import itertools
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd

from covidjax.inference.model import Model
from covidjax.serving.cases import Case
from covidjax.serving.limits import RequestError
from covidjax.serving.schemas import Prediction, WorklistChanges, WorklistRow
from covidjax.serving.scorer import Scorer
from covidjax.serving.uploads import Upload
from covidjax.storage.atomic_write import write_csv

SCORING_THREAD_COUNT = 4  # so that an upload does not wait for all command-line inputs
PENDING_ERROR = "it has not been scored yet"


@dataclasses.dataclass
class Entry:
    """A case, its result so far, and the worklist's revision at its last change."""

    id: str
    case: Case
    result: Prediction
    is_uploaded: bool
    revision: int


class Worklist:
    """Thread-safe. It owns the uploads of its cases."""

    def __init__(self, model: Model, scorer: Scorer, max_uploaded_cases: int) -> None:
        self._model = model
        self._scorer = scorer
        self._max_uploaded_cases = max_uploaded_cases
        self._entries: dict[str, Entry] = {}
        self._uploads: list[Upload] = []
        self._revision = self._removal_revision = 1
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(SCORING_THREAD_COUNT)

    def add_cases(self, cases: list[Case], upload: Upload | None = None) -> list[str]:
        """List ``cases`` at once, start to score them, and return their ids."""
        with self._lock:
            if upload:
                self._check_capacity(len(cases))
                self._uploads.append(upload)
            self._revision += 1
            entries = [
                Entry(
                    secrets.token_hex(8), c, Prediction(name=c.name), bool(upload), self._revision
                )
                for c in cases
            ]
            self._entries |= {entry.id: entry for entry in entries}
        self._pool.submit(self._score_entries, entries)
        return [entry.id for entry in entries]

    def get_entry(self, case_id: str) -> Entry:
        if (entry := self._entries.get(case_id)) is None:
            raise RequestError(404, "There is no case with that id.")
        return entry

    def list_changes(self, since: int) -> WorklistChanges:
        """Return the rows that changed after the revision ``since``, or all after a removal."""
        with self._lock:
            is_complete = not self._removal_revision <= since <= self._revision
            entries = [e for e in self._entries.values() if is_complete or e.revision > since]
            revision = self._revision
        rows = list(map(self._make_row, entries))
        return WorklistChanges(revision=revision, is_complete=is_complete, cases=rows)

    def remove_uploads(self) -> None:
        with self._lock:
            self._entries = {key: e for key, e in self._entries.items() if not e.is_uploaded}
            uploads, self._uploads = self._uploads, []
            self._revision = self._removal_revision = self._revision + 1
        for upload in uploads:
            upload.delete_files()

    def format_csv(self) -> str:
        """Return the table of ``covidjax predict``, with any labels and mistakes."""
        rows = self.list_changes(since=0).cases
        columns = {
            "path": [row.name for row in rows],
            "prediction": [row.prediction for row in rows],
            **{
                f"p_{name}": [row.probabilities and row.probabilities[name] for row in rows]
                for name in self._model.classes
            },
            "threshold": [self._model.card["threshold"]] * len(rows),
            "unfamiliar": [row.unfamiliar for row in rows],
            "error": [row.error or ("" if row.prediction else PENDING_ERROR) for row in rows],
            "suspicious_slice": pd.array([row.suspicious_slice for row in rows], "Int64"),
            "label": [row.label for row in rows],
            "mistake": [row.mistake for row in rows],
        }
        table = pd.DataFrame(columns)
        optional_columns = ("threshold", "suspicious_slice", "label", "mistake")
        stream = io.StringIO()
        write_csv(
            table.drop(columns=[c for c in optional_columns if table[c].isna().all()]), stream
        )
        return stream.getvalue()

    def close(self) -> None:
        """Wait for the scoring threads, which end once the scorer is closed."""
        self._pool.shutdown(cancel_futures=True)

    def _check_capacity(self, case_count: int) -> None:
        case_count += sum(entry.is_uploaded for entry in self._entries.values())
        if case_count > self._max_uploaded_cases:
            raise RequestError(
                507,
                f"The worklist holds at most {self._max_uploaded_cases:,} uploaded cases; got "
                f"{case_count:,}. Remove the uploads, or name the inputs on the command line.",
            )

    def _score_entries(self, entries: list[Entry]) -> None:
        listed_entries = itertools.takewhile(lambda entry: entry.id in self._entries, entries)
        results = self._scorer.score_cases(entry.case for entry in listed_entries)
        for entry, result in zip(entries, results, strict=False):
            with self._lock:
                self._revision += 1
                entry.result, entry.revision = result, self._revision

    def _make_row(self, entry: Entry) -> WorklistRow:
        result, label = entry.result, entry.case.label
        is_comparable = result.prediction is not None and label in self._model.classes
        return WorklistRow(
            **result.model_dump(exclude={"slices"}),
            id=entry.id,
            label=label,
            mistake=result.prediction != label if is_comparable else None,
            is_uploaded=entry.is_uploaded,
        )
