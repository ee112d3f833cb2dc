"""The JSON responses. Their docstrings and descriptions appear in the OpenAPI description."""

from typing import Literal, Self

from pydantic import BaseModel, Field

from covidjax.inference.model import Model
from covidjax.inference.thresholds import describe_decision_rule
from covidjax.serving.limits import Limits
from covidjax.version import __version__


class SliceScore(BaseModel):
    """The probabilities of one slice of a volume."""

    slice: int = Field(description="The slice's number, from 1 at the head.")
    probabilities: dict[str, float]


class Prediction(BaseModel):
    """The result for one image or volume. With an error, it has only a name."""

    name: str
    prediction: str | None = None
    probabilities: dict[str, float] | None = Field(default=None, description="By class.")
    unfamiliar: bool | None = Field(
        default=None, description="Whether the scan is unlike the training data."
    )
    error: str | None = None
    suspicious_slice: int | None = Field(
        default=None, description="For a volume, the number of the slice with the highest score."
    )
    slices: list[SliceScore] = Field(default=[], description="A volume's scored slices.")


class Predictions(BaseModel):
    predictions: list[Prediction]
    notes: list[str] = Field(description="What was left out or inferred.")


class ModelDescription(BaseModel):
    """The served model, and the server's limits."""

    notice: str
    method: str
    features: str | None
    head: str
    region: str | None = Field(description="What the model sees: lungs or image.")
    classes: list[str]
    positive: str | None
    threshold: float | None = Field(
        description="The positive class is predicted from this probability on. If it is null, the "
        "most probable class is predicted."
    )
    sensitivity: float | None = Field(description="The target that the threshold was chosen for.")
    decision_rule: str = Field(description="How the predicted class is chosen, as a phrase.")
    training_samples: dict[str, int] = Field(description="By class.")
    calibrated_on: int = Field(description="The number of held-out predictions; 0 if none.")
    version: str = Field(description="The version of covidjax that serves the model.")
    limits: Limits

    @classmethod
    def from_model(cls, model: Model, limits: Limits) -> Self:
        return cls.model_validate(
            {
                **model.card,
                "decision_rule": describe_decision_rule([model.card]),
                "training_samples": model.card["data"]["samples"],
                "version": __version__,
                "limits": limits,
            }
        )


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Error(BaseModel):
    detail: str


class WorklistRow(Prediction):
    """A case on the worklist. Until it is scored, it has neither a prediction nor an error."""

    id: str
    label: str | None
    mistake: bool | None = Field(description="Null unless it is scored and labeled with a class.")
    is_uploaded: bool


class WorklistChanges(BaseModel):
    """The rows that changed after a revision, without their slices."""

    revision: int
    is_complete: bool = Field(description="Whether these rows replace all earlier ones.")
    cases: list[WorklistRow]


class UploadSummary(BaseModel):
    ids: list[str]
    notes: list[str]


class CaseDetails(BaseModel):
    """What is needed to display a case."""

    slice_count: int
    is_hounsfield: bool = Field(description="If false, pixel values are percentages.")
    window: tuple[float, float] = Field(description="The center and width that the model uses.")
    slices: list[SliceScore]
