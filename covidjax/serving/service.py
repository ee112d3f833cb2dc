"""The state of a running server: the model, its threads, the worklist and the uploads."""

import asyncio
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from starlette.requests import Request

from covidjax.errors import InputError
from covidjax.features.regions import Region
from covidjax.inference.model import Model
from covidjax.serving.cases import index_upload
from covidjax.serving.display import OpenScan, compute_slice_heatmap
from covidjax.serving.limits import Limits, RequestError
from covidjax.serving.multipart import receive_files
from covidjax.serving.schemas import Predictions, UploadSummary
from covidjax.serving.scorer import Scorer, make_sample_slice
from covidjax.serving.uploads import Upload, UploadStore
from covidjax.serving.worklist import Worklist
from covidjax.storage.staging import create_staging_directory

MAX_OPEN_SCANS = 3
Result = TypeVar("Result")


class Service:
    """What the routes share. Create it with ``open_service``."""

    def __init__(self, model: Model, upload_directory: Path, limits: Limits) -> None:
        self.model = model
        self.limits = limits
        self.scorer = Scorer(model)
        self.worklist = Worklist(model, self.scorer, limits.uploaded_cases)
        self.open_scan = functools.lru_cache(MAX_OPEN_SCANS)(functools.partial(OpenScan, model))
        self._store = UploadStore(upload_directory, limits)
        self._request_count = 0  # only the event loop's thread uses it
        self._request_pool = ThreadPoolExecutor(limits.concurrent_requests)

    def compile_programs(self) -> None:
        """Compile all that a request can run, so that none waits for the compiler."""
        assert self.model.extractor is not None
        self.scorer.compile_programs()
        make_sample_slice(Region.from_name("lungs"))
        if self.model.saliency_baselines is not None:
            compute_slice_heatmap(self.model, make_sample_slice(self.model.extractor.region), 0)

    async def predict_upload(self, request: Request) -> Predictions:
        """Score the request's files, and delete them."""

        def score_upload(upload: Upload) -> Predictions:
            cases, notes = index_upload(self.model, upload)
            predictions = list(self.scorer.score_cases(cases))
            upload.delete_files()
            return Predictions(predictions=predictions, notes=notes)

        return await self._process_upload(request, score_upload)

    async def add_upload(self, request: Request) -> UploadSummary:
        """Add the request's files to the worklist."""

        def list_upload(upload: Upload) -> UploadSummary:
            cases, notes = index_upload(self.model, upload)
            return UploadSummary(ids=self.worklist.add_cases(cases, upload), notes=notes)

        return await self._process_upload(request, list_upload)

    def remove_uploads(self) -> None:
        self.worklist.remove_uploads()
        self.open_scan.cache_clear()

    def close(self) -> None:
        """Stop all threads, so that none writes a file afterwards."""
        self.scorer.close()
        self.worklist.close()
        self._request_pool.shutdown()

    async def _process_upload(
        self, request: Request, process: Callable[[Upload], Result]
    ) -> Result:
        """Receive the files, and call ``process`` in a thread. After a failure they are deleted."""
        if self._request_count >= self.limits.concurrent_requests:
            raise RequestError(
                503, f"The queue of {self.limits.concurrent_requests} requests is full. Try again."
            )
        upload = Upload(self._store)
        self._request_count += 1
        try:
            await receive_files(request, upload, self.limits.idle_seconds)
            return await asyncio.wrap_future(self._request_pool.submit(process, upload))
        except BaseException as error:
            upload.delete_files()
            if isinstance(error, asyncio.CancelledError):  # uvicorn would log a traceback
                raise RequestError(503, "The server is stopping.") from None
            raise
        finally:
            self._request_count -= 1


@contextlib.contextmanager
def open_service(model: Model, limits: Limits) -> Iterator[Service]:
    """Yield a service whose uploads are in a private temporary directory until the block ends.

    SIGTERM and SIGHUP also remove the directory. After SIGKILL, the next server does.
    """
    if model.extractor is None:
        raise InputError(
            "The model was trained on a feature table, so it cannot read the scans that a server "
            "receives. Use 'covidjax predict MODEL TABLE', or train a model on images."
        )
    with (
        create_staging_directory(Path(tempfile.gettempdir())) as directory,
        contextlib.closing(Service(model, directory, limits)) as service,
    ):
        yield service
