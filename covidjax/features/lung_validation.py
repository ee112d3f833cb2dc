"""The check that every scan has lungs, which runs before a lung model is trained or tested."""

import dataclasses

from covidjax.data import thumbnails
from covidjax.data.dataset import ValidatedScans
from covidjax.data.scan_cache import open_scan_store
from covidjax.data.validation import ReadErrors, drop_unreadable_scans
from covidjax.errors import InputError
from covidjax.features import lung_thumbnails
from covidjax.features.extractor import Extractor
from covidjax.features.regions import RegionSlice
from covidjax.imaging.preprocessing import Slices
from covidjax.imaging.scan import Scan
from covidjax.segmentation.segmenter import NO_LUNGS

MAX_LUNGLESS_FRACTION = 0.5  # with more, the data is not of chests


def drop_lungless_scans(data: ValidatedScans, extractor: Extractor | None) -> ValidatedScans:
    """Treat the scans without lungs as unreadable: drop them with ``skip_unreadable``, or raise.

    Args:
        data: The scans.
        extractor: The extractor that will read them, whose features are cached for that. If it
            reads whole images, nothing is checked. None stands for a lung model yet to be trained.
    """
    if extractor and not extractor.region.is_lungs:
        return data
    scans = dataclasses.replace(data, preprocessing=data.preprocessing.with_masking(False))
    errors = (
        _extract_with_thumbnails(scans, extractor)
        if extractor
        else lung_thumbnails.read_lung_thumbnails(scans).errors
    )
    lungless_count = list(errors.values()).count(NO_LUNGS)
    if not lungless_count:
        return drop_unreadable_scans(data, errors)
    if lungless_count > MAX_LUNGLESS_FRACTION * len(data):
        raise InputError(
            f"No lungs were found in {lungless_count} of {len(data)} scans. If they are not "
            "frontal chest X-rays or axial chest CT, use a method with `region='image'`."
        )
    advice = " A method with `region='image'` needs no lungs."
    return drop_unreadable_scans(data, errors, "were unreadable or had no lungs", advice)


def _extract_with_thumbnails(data: ValidatedScans, extractor: Extractor) -> ReadErrors:
    """Cache the features and, from the same decoding and segmentation, each image's thumbnails."""
    image_values, lung_values = {}, {}

    def encode_scan(key: str, scan: Scan, decoded: Slices, slices: list[RegionSlice]) -> None:
        if decoded.stack.slice_count == 1:  # those of a volume are of other slices
            image_values[key] = thumbnails.encode_thumbnail(scan, decoded.images[0], decoded.stack)
            lung_values[key] = lung_thumbnails.encode_thumbnails(slices)

    _, errors = extractor.extract_readable_slices(data, encode_scan)
    with open_scan_store(thumbnails.get_cache_namespace(), data.preprocessing) as store:
        store.put_values(image_values)
    namespace = lung_thumbnails.get_cache_namespace(extractor.region)
    with open_scan_store(namespace, lung_thumbnails.limit_slice_count(data.preprocessing)) as store:
        store.put_values(lung_values)
    return errors
