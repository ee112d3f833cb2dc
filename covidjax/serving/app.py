"""The HTTP routes: the prediction API, the worklist and the viewer's static files."""

import mimetypes
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from covidjax.imaging.decoding import UnreadableImageError
from covidjax.serving import schemas
from covidjax.serving.access import AccessMiddleware, AccessPolicy
from covidjax.serving.display import OpenScan
from covidjax.serving.limits import RequestError
from covidjax.serving.multipart import FIELD_NAME
from covidjax.serving.service import Service
from covidjax.version import __version__

STATIC_DIRECTORY = Path(__file__).with_name("static")
_FILES_SCHEMA = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM_SCHEMA = {
    "type": "object",
    "properties": {FIELD_NAME: _FILES_SCHEMA},
    "required": [FIELD_NAME],
}
# These routes stream the body themselves, so FastAPI cannot infer its description.
UPLOAD_ROUTE_OPTIONS: dict[str, Any] = {
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}},
        }
    },
    "responses": {
        status_code: {"model": schemas.Error, "description": description}
        for status_code, description in {
            400: "The body is malformed or truncated.",
            413: "The request has too many bytes or files.",
            422: "The request has no files.",
            503: "The queue is full.",
            507: "The storage for uploads is full.",
        }.items()
    },
}


def create_app(service: Service, policy: AccessPolicy) -> FastAPI:
    # FastAPI's documentation pages would load scripts from another site.
    app = FastAPI(
        title="covidjax",
        version=__version__,
        description=service.model.card["notice"],
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(AccessMiddleware, policy=policy)
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may say text/plain
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))

    @app.exception_handler(UnreadableImageError)
    async def refuse_unreadable_scan(request: Request, error: UnreadableImageError) -> Response:
        raise RequestError(422, error.reason)

    @app.get("/", include_in_schema=False)
    async def get_viewer() -> FileResponse:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/health")
    async def get_health() -> schemas.Health:
        """The server answers only once the model is loaded and compiled."""
        return schemas.Health()

    @app.get("/v1/model")
    async def get_model() -> schemas.ModelDescription:
        return schemas.ModelDescription.from_model(service.model, service.limits)

    @app.post("/v1/predict", **UPLOAD_ROUTE_OPTIONS)
    async def predict_files(request: Request) -> schemas.Predictions:
        """Classify images, DICOM files or series, volumes and zip archives. Nothing is kept."""
        return await service.predict_upload(request)

    app.include_router(_create_worklist_router(service))
    app.include_router(_create_case_router(service))
    return app


def _create_worklist_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["viewer"])

    @router.get("/cases")
    def list_cases(since: int = 0) -> schemas.WorklistChanges:
        return service.worklist.list_changes(since)

    @router.post("/cases", status_code=202, **UPLOAD_ROUTE_OPTIONS)
    async def add_cases(request: Request) -> schemas.UploadSummary:
        """Add files to the worklist. They are scored in the background."""
        return await service.add_upload(request)

    @router.delete("/uploads", status_code=204)
    def remove_uploads() -> None:
        """Delete the uploaded cases and their files."""
        service.remove_uploads()

    @router.get("/predictions.csv", response_class=Response)
    def download_predictions() -> Response:
        return Response(service.worklist.format_csv(), media_type="text/csv")

    return router


def _create_case_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/cases/{case_id}", tags=["viewer"])

    def open_case(case_id: str, slice_number: int = 1) -> OpenScan:
        case = service.worklist.get_entry(case_id).case
        if case.error:
            raise RequestError(422, case.error)
        scan = service.open_scan(case.scan)
        if not 1 <= slice_number <= scan.slice_count:
            raise RequestError(404, f"slice must be 1 to {scan.slice_count}, got {slice_number}.")
        return scan

    @router.get("")
    def get_case(case_id: str) -> schemas.CaseDetails | schemas.Error:
        """An unreadable scan is a regular result, which gives the reason."""
        entry = service.worklist.get_entry(case_id)
        try:
            scan = open_case(case_id)
        except UnreadableImageError as error:
            return schemas.Error(detail=error.reason)
        except RequestError as error:
            return schemas.Error(detail=str(error))
        return schemas.CaseDetails(
            slice_count=scan.slice_count,
            is_hounsfield=scan.is_hounsfield,
            window=scan.window,
            slices=entry.result.slices,
        )

    @router.get("/slices/{slice_number}/pixels", response_class=Response)
    def get_pixels(case_id: str, slice_number: int) -> Response:
        """Rows of X-Width little-endian uint16. A pixel's value is X-Slope · n + X-Intercept."""
        values, slope, intercept = open_case(case_id, slice_number).encode_pixels(slice_number - 1)
        numbers = {"X-Width": values.shape[1], "X-Slope": slope, "X-Intercept": intercept}
        headers = {name: str(number) for name, number in numbers.items()}
        return Response(values.tobytes(), headers=headers, media_type="application/octet-stream")

    @router.get("/slices/{slice_number}/outlines")
    def get_outlines(case_id: str, slice_number: int) -> list[list[list[float]]]:
        """The lungs, as polygons of (x, y) fractions of the image's width and height."""
        return open_case(case_id, slice_number).trace_lung_outlines(slice_number - 1)

    @router.get("/slices/{slice_number}/heatmaps/{class_index}")
    def get_heatmap(case_id: str, slice_number: int, class_index: int) -> list[list[float]]:
        """Each region's contribution to a class's log-odds, on a grid that covers the image."""
        if not 0 <= class_index < (count := len(service.model.classes)):
            raise RequestError(404, f"class_index must be 0 to {count - 1}, got {class_index}.")
        return open_case(case_id, slice_number).compute_heatmap(slice_number - 1, class_index)

    return router
