"""What a DICOM header says that its image shows: the view, the body part and the processing."""

import re
import unicodedata

from covidjax.data.exports.exclusions import OTHER_BODY_PART_REASON
from covidjax.imaging.readers import dicom_header
from covidjax.imaging.readers.dicom_header import get_frame_attribute, get_text, pydicom

AMBIGUOUS_MODALITIES = {"", "OT", "SC", "RF", "XA"}

# These patterns search the result of _normalize_words: upper-case words between single spaces.
LOCALIZER = re.compile(r"LOCALI[SZ]ER|SCOUT|TOPOGRAM|SURVIEW|SCANOGRAM")
SETTINGS_PAGE = re.compile(r"DOSE ?(REPORT|INFO|RECORD)|(PATIENT|EXAM) PROTOCOL")
SCREEN_SAVE = re.compile(r"SCREEN ?SAVE")  # may be the only copy of a radiograph
RENDERING = re.compile(r"\b(MIP|MINIP|M(AX|IN) IP|VRT?|SSD|CPR)\b|RENDER")
BOLUS_TRACKING = re.compile(r"MONITORING|TEST ?BOLUS|SMART ?PREP SERIES|\b(TRACKER|LOCATOR)\b")
# Diagnostic series are also named after the technique, so it must be the whole description.
BOLUS_TECHNIQUE = re.compile(r"^(BOLUS ?TRACK(ING)?|SMART ?PREP|SURE ?START)$")
REPROCESSED = re.compile(r"\bBONE\b|SOFT ?TISSUE|SUPPRESS|CLEARREAD|ENHANCE|TUBE (AND )?LINE")
FRONTAL = re.compile(r"\b(AP|PA|[LR]LD)\b|ANTERO|POSTERO|FRONTAL|DECUB")
LATERAL = re.compile(
    r"\b(CHEST|THORAX|CXR|[LR])?(LAT|LATERALE?)\b|\b(LL|RL|PROFILO?|PERFIL)\b|SEITL|SWIMMER"
)
OBLIQUE = re.compile(r"\b([LR][LAP]O|OBL)\b|OBLI[QC]U")
CHEST = re.compile(
    r"CHEST|TH?ORAX|TH?ORAC(?!\w* SPINE)|LUNG|PULM|MEDIAST|POUMON|PECHO|WHOLE ?BODY"
    r"|\b(CXR|THX|THOR|CTPA|[CT]AP|C A P)\b|\b(THOR|THX|CH|CHST) ?ABD"
)
ABDOMEN = re.compile(r"\b(ABD|PELVI)")
OTHER_BODY_PART = re.compile(
    r"\b(ABD|PELVI|EXTREMIT|CERVICAL|LUMBAR|CRANI|MANDIB|MAXILL)|(SPINE|NECK|LIMB)\b"
    r"|\b(HEAD(?! FIRST)|SKULL|BRAIN|FACIAL|ORBIT|SINUS(ES)?|JAW|TMJ"
    r"|SHOULDER|CLAVICLE|SCAPULA|STERNUM|RIB|HUMERUS|(FORE|UPPER)?ARM(?!S? (UP|DOWN))|ELBOW"
    r"|WRIST|HAND(?! INJ)|FINGER|THUMB|HIP|SACRUM|COCCYX|FEMUR|THIGH|KNEE|PATELLA|LEG|TIBIA"
    r"|ANKLE|CALCANEUS|FOOT|TOE|KUB|LIVER|KIDNEY|PANCREAS|COLON|BLADDER|PROSTATE)S?\b"
)


def get_skip_reason(header: pydicom.Dataset, frame_index: int = 0) -> str:
    """Return why a frame is neither a frontal chest radiograph nor an axial chest CT, or ""."""
    modality = dicom_header.get_modality(header)
    if not dicom_header.is_image(header):
        return "not an image"
    if not modality and get_text(header, "Modality") not in AMBIGUOUS_MODALITIES:
        return "neither an X-ray nor a CT scan"
    frame_type = get_frame_attribute(header, frame_index, "FrameType")
    image_type = _normalize_words(frame_type or header.get("ImageType"))
    description = _normalize_words(header.get("SeriesDescription"))
    both = f"{image_type} {description}"
    if LOCALIZER.search(both if modality == "ct" else image_type):
        return "a localizer"
    if get_text(header, "ConversionType") == "SD":
        return "a scanned document"
    if SETTINGS_PAGE.search(both) or (modality != "xray" and SCREEN_SAVE.search(both)):
        return "a page of scanner settings"
    if modality != "xray" and RENDERING.search(both):
        return "a rendering or an intensity projection"
    if modality == "ct" and (BOLUS_TRACKING.search(both) or BOLUS_TECHNIQUE.search(description)):
        return "bolus tracking"
    if _is_other_body_part(header, frame_index) and not may_extend_to_chest(header):
        return OTHER_BODY_PART_REASON
    if modality != "ct":
        return _get_other_view(header)
    is_axial = dicom_header.is_axial(header, frame_index)
    return "" if is_axial else "not axial (convert such a series to NIfTI)"


def may_extend_to_chest(header: pydicom.Dataset) -> bool:
    """Return whether a CT series is tagged as abdominal in a study that includes the chest.

    BodyPartExamined has one value, so a single pass over both often has ``ABDOMEN``.
    """
    body_part, series, protocol, study = (
        _normalize_words(header.get(keyword))
        for keyword in ("BodyPartExamined", "SeriesDescription", "ProtocolName", "StudyDescription")
    )
    return bool(
        dicom_header.get_modality(header) == "ct"
        and ABDOMEN.search(body_part)
        and CHEST.search(f"{protocol} {study}")
        and not (CHEST.search(f"{body_part} {series}") or OTHER_BODY_PART.search(series))
    )


def is_raw(header: pydicom.Dataset) -> bool:
    """Return whether a radiograph is the detector's output, before processing for display."""
    intent = _normalize_words(header.get("PresentationIntentType"))
    return intent == "FOR PROCESSING" or "For Processing" in dicom_header.get_sop_class_name(header)


def is_secondary(header: pydicom.Dataset) -> bool:
    """Return whether the image may be made from another: a capture, or a reprocessed radiograph.

    Public datasets store their only images like this too, so it is no reason to skip a file.
    """
    if "Secondary Capture" in dicom_header.get_sop_class_name(header):
        return True
    if get_text(header, "PhotometricInterpretation").startswith(("RGB", "YBR", "PALETTE")):
        return True
    text = _normalize_words([header.get("ImageType"), header.get("SeriesDescription") or ""])
    return dicom_header.get_modality(header) == "xray" and bool(REPROCESSED.search(text))


def _normalize_words(value: object) -> str:
    """Return the letters of ``value`` in upper case, without accents, with spaces between words.

    >>> _normalize_words("Tórax_lat2")
    'TORAX LAT'
    """
    text = unicodedata.normalize("NFKD", str(value or "")).encode("ascii", "ignore").decode()
    return " ".join(re.findall("[A-Z]+", text.upper()))


def _get_code_meaning(codes: pydicom.Sequence | None) -> str:
    return get_text(codes[0], "CodeMeaning") if codes else ""


def _is_other_body_part(header: pydicom.Dataset, frame_index: int) -> bool:
    """Decide by the most specific attribute that names a body part. An unknown name is kept."""
    values = (
        header.get("SeriesDescription"),
        header.get("BodyPartExamined"),
        _get_code_meaning(get_frame_attribute(header, frame_index, "AnatomicRegionSequence")),
        header.get("ProtocolName"),
        header.get("StudyDescription"),
    )
    for text in map(_normalize_words, values):
        if CHEST.search(text):
            return False
        if OTHER_BODY_PART.search(text):
            return True
    return False


def _get_other_view(header: pydicom.Dataset) -> str:
    """Return "a lateral view", "an oblique view" or "", by the first attribute that is clear."""
    values = (
        header.get("ViewPosition"),
        _get_code_meaning(header.get("ViewCodeSequence")),
        _infer_view_from_orientation(header),
        header.get("SeriesDescription"),
        header.get("AcquisitionDeviceProcessingDescription"),
        header.get("ProtocolName"),
    )
    for text in map(_normalize_words, values):
        if OBLIQUE.search(text):
            return "an oblique view"
        is_lateral = bool(LATERAL.search(text))
        if is_lateral != bool(FRONTAL.search(text)):
            return "a lateral view" if is_lateral else ""
    return ""


def _infer_view_from_orientation(header: pydicom.Dataset) -> str:
    """Return "lateral" if an image axis runs front to back."""
    directions = _normalize_words(header.get("PatientOrientation")).split()
    return "lateral" if any(direction[0] in "AP" for direction in directions) else ""
