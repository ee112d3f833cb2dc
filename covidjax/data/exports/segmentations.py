"""Detection of the masks and label maps that are stored among scans."""

import collections
import itertools
import re
from pathlib import Path

import numpy as np

from covidjax.data.labels import normalize_text
from covidjax.imaging.decoding import UnreadableImageError, open_stack, wrap_read_errors
from covidjax.imaging.readers.hounsfield import select_sample_indices
from covidjax.imaging.scan import ARRAY_SUFFIXES, IMAGE_SUFFIXES, VOLUME_SUFFIXES, has_suffix

# Patterns of one lowercase word in a file name.
MASK_WORD = re.compile(
    r"[a-z]*masks?|(lung)?seg(s|m|mentations?)?|label(s|map)?|annotations?|gt|roi"
)
ANATOMY_WORD = re.compile(r"lungs?|lobes?|lesions?|infections?|ggo|left|right")
IMAGE_WORD = re.compile(r"ct|cxr|xray|im(g|age|aging)?|vol(ume)?|scan|org|orig(inal)?|raw|data")
MASK_DIRECTORY = re.compile(r"(^|[ _-]|lung|manual)masks?$")
LABEL_DIRECTORY = re.compile(r"seg(s|mentations?)|labels(tr|ts)?|annotations|ground.?truths?")
AMBIGUOUS_DIRECTORY = re.compile(r"gt|seg")  # may also be a patient's initials, or a class
MAX_LABEL_COUNT = 32  # in one slice of a label map
MAX_LABEL_VALUE = 255
SAMPLED_SLICE_COUNT = 5
# A lossy or soft mask has most pixels near zero or near its maximum.
MAX_INTERMEDIATE_FRACTION = 0.05
INTERMEDIATE_RANGE = (0.1, 0.9)  # as fractions of the maximum


def strip_extension(name: str) -> str:
    """Remove the extension, and any ``.gz`` after it.

    >>> strip_extension("1.2.nii.gz"), strip_extension("1.2.png"), strip_extension("IM1")
    ('1.2', '1.2', 'IM1')
    """
    return re.sub(r"(?i)\.\w+(\.gz)?$", "", name)


def is_volume_name(name: str) -> bool:
    """Return True for the extension of a supported format that is neither raster nor DICOM."""
    return name.lower().endswith(VOLUME_SUFFIXES + ARRAY_SUFFIXES)


def is_lung_mask_directory(name: str) -> bool:
    """Return True for ``masks`` or ``Lung masks``, but not ``infection masks``."""
    return bool(re.fullmatch(r"(lungs?[ _-]?)?masks?", normalize_text(name)))


def find_mask_directories(parent: Path, names: list[str], has_scan_files: bool) -> list[str]:
    """Return those of the directories ``names`` in ``parent`` that contain masks or label maps."""
    has_images_directory = "images" in map(normalize_text, names)
    has_siblings = has_scan_files or len(names) > 1

    def is_mask_directory(name: str) -> bool:
        text = normalize_text(name)
        if has_images_directory and re.search("mask|segmentation", text):
            return True
        if has_siblings and AMBIGUOUS_DIRECTORY.fullmatch(text):
            files = (
                file for file in (parent / name).rglob("[!.]*") if has_suffix(file, IMAGE_SUFFIXES)
            )
            return has_images_directory or any(map(_is_label_map, itertools.islice(files, 1)))
        return bool(
            MASK_DIRECTORY.search(text) or (has_siblings and LABEL_DIRECTORY.fullmatch(text))
        )

    return list(filter(is_mask_directory, names))


def find_segmentations(directory: Path, names: list[str]) -> set[str]:
    """Return those of the image files ``names`` in ``directory`` that are segmentations.

    A name with a word such as ``seg`` suffices if the rest of it equals a scan's name. Pixels are
    read only where the name is ambiguous, as for ``1_lung.nii`` beside ``1.nii``.
    """
    words = {name: _split_words(name) for name in names}
    mask_names = {name for name in names if any(map(MASK_WORD.fullmatch, words[name]))}
    has_mask_directory_name = any(map(MASK_WORD.fullmatch, _split_words(directory.name)))
    case_ids = {name: _get_case_id(words[name]) for name in names}
    scan_counts = collections.Counter(case_ids[name] for name in names if name not in mask_names)

    def is_segmentation(name: str) -> bool:
        case_id = case_ids[name]
        match_count = sum(scan_counts[case_id[:length]] for length in range(len(case_id) + 1))
        if name in mask_names and scan_counts[case_id]:
            return True
        if is_volume_name(name):
            is_ambiguous = match_count > 1 or name in mask_names or has_mask_directory_name
        elif name in mask_names:
            is_ambiguous = match_count > 0
        else:
            is_ambiguous = match_count > 1 and any(map(ANATOMY_WORD.fullmatch, words[name]))
        return is_ambiguous and _is_label_map(directory / name)

    return set(filter(is_segmentation, names))


def _split_words(name: str) -> list[str]:
    """Split at separators, around numbers and in camel case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", strip_extension(name))
    return re.findall(r"\d+|[^\W\d_]+", spaced.casefold())


def _get_case_id(words: list[str]) -> tuple[str, ...]:
    """Return the words that a scan and its segmentation have in common."""
    patterns = (MASK_WORD, ANATOMY_WORD, IMAGE_WORD)
    return tuple(word for word in words if not any(p.fullmatch(word) for p in patterns))


def _is_label_map(file: Path) -> bool:
    """Return whether each of a sample of slices looks like a segmentation's."""
    try:
        with wrap_read_errors(file):
            stack = open_stack((file,), is_mask=True)
            indices = select_sample_indices(stack.slice_count, SAMPLED_SLICE_COUNT)
            return all(_is_label_slice(stack.read_slice(index)) for index in indices)
    except UnreadableImageError:
        return False  # validation reports it


def _is_label_slice(pixels: np.ndarray) -> bool:
    """Return whether ``pixels`` are a few small, nonnegative integers, or are nearly binary."""
    values = np.unique(pixels)
    if not 0 <= values[0] <= values[-1] <= MAX_LABEL_VALUE:
        return False
    if len(values) <= MAX_LABEL_COUNT and np.array_equal(values, values.astype(int)):
        return True
    low, high = np.multiply(INTERMEDIATE_RANGE, values[-1])
    return bool(np.mean((low < pixels) & (pixels < high)) < MAX_INTERMEDIATE_FRACTION)
