"""Normalization of class, column and split names, label maps, and the positive class."""

import fnmatch
import re
import unicodedata
from collections.abc import Mapping, Sequence

from covidjax.errors import InputError, format_list

_DISEASE_PATTERN = r"(co ?vid|sars ?co ?v|corona ?virus|\bn ?co ?v\b)"
_NEGATION_PATTERN = re.compile(
    rf"(non|\bno|\bnot|\bun|\bpre|\bpost|without|than) ?{_DISEASE_PATTERN}|\bn ?covid"
    rf"|neg|free|absent|ruled out|excluded|\b(no|non|not|false|minus)\b"
)
_NORMAL_PATTERN = re.compile(r"normal|healthy|nofindings?|controls?|clear|negativeforpneumonia")
LabelMap = Mapping[str, str]  # pattern -> class, or "" to drop the rows


def normalize_text(name: object) -> str:
    """Normalize case, whitespace and Unicode form, and remove a spreadsheet's trailing ``.0``.

    >>> normalize_text(" No  Findings") == normalize_text("no findings")
    True
    """
    words = unicodedata.normalize("NFKC", str(name)).split()
    return re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(words).casefold())


def normalize_column_name(name: object) -> str:
    """Remove case, whitespace and punctuation."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


def normalize_class_name(name: object) -> str:
    """Apply ``normalize_text``, and remove trailing punctuation and word separators.

    Signs and separators between digits are significant.

    >>> {normalize_class_name(name) for name in ("COVID-19", "covid 19.", "Covid_19", "covid19")}
    {'covid19'}
    >>> [normalize_class_name(name) for name in ("COVID-", "COVID?", "grade -1", "1-2", "1.5")]
    ['covid-', 'covid?', 'grade -1', '1-2', '1.5']
    """
    letter = r"[^\W\d_]"
    alphanumeric = r"[^\W_]"
    separator = r"[ _\u2010-\u2013-]"
    after_letter = rf"(?<={letter}){separator}(?={alphanumeric})"
    before_letter = rf"(?<={alphanumeric}){separator}(?={letter})"
    return re.sub(f"{after_letter}|{before_letter}", "", normalize_text(name).rstrip(".,; "))


def parse_split(name: object) -> str | None:
    """Return "train", "val" or "test" if ``name`` is a spelling of one of them.

    >>> parse_split("Training set"), parse_split("val_images"), parse_split("testicle")
    ('train', 'val', None)
    """
    pattern = r"(?:(train|test)(?:ing)?|val|valid|validation|dev)[ _-]?(?:set|data|images)?"
    match = re.fullmatch(pattern, normalize_text(name))
    if match is None:
        return None
    return match[1] or "val"


def is_covid_name(name: object) -> bool:
    """Return True for ``COVID-19`` or ``CT_COVID``, but not ``non-COVID`` or ``covid negative``."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).casefold()
    words = re.sub(r"[\W_]+", " ", re.sub(r"-(ve)?\)?\s*$", " minus", spaced))
    return bool(re.search(_DISEASE_PATTERN, words)) and not _NEGATION_PATTERN.search(words)


def is_normal_name(name: object) -> bool:
    """Return True for ``normal``, ``No Finding`` and their synonyms."""
    return bool(_NORMAL_PATTERN.fullmatch(normalize_class_name(name)))


def matches_pattern(text: str, pattern: str) -> bool:
    """Compare as class names are compared. ``*`` matches any characters, but no blank ``text``.

    >>> matches_pattern("Viral/COVID-19", "*covid 19"), matches_pattern("COVID", "COVID?")
    (True, False)
    """
    if not text:
        return not pattern
    escaped = re.sub(r"[?\[]", r"[\g<0>]", pattern)
    return any(
        fnmatch.fnmatchcase(normalize(text), normalize(escaped))
        for normalize in (normalize_text, normalize_class_name)
    )


def find_label_pattern(label: str, label_map: LabelMap) -> str | None:
    """Return the first pattern that matches the whole ``label``, or one of its findings."""
    findings = re.split(r"[|;]|,(?!\d)", label)
    if label.startswith("[") and label.endswith("]"):  # a Python or JSON list
        findings = [finding.strip("[]'\" ") for finding in findings]
    texts = {label, *filter(None, map(str.strip, findings))}
    return next((p for p in label_map if any(matches_pattern(text, p) for text in texts)), None)


def map_label(label: str, label_map: LabelMap) -> str:
    """Return the class of ``label``, which is "" if it is dropped.

    >>> [map_label(label, {"Mass": "tumor", "E*": ""}) for label in ("Edema|Mass", "Edema", "ILD")]
    ['tumor', '', 'ILD']
    """
    pattern = find_label_pattern(label, label_map)
    return label if pattern is None else label_map[pattern]


def compose_label_maps(first: LabelMap, second: LabelMap) -> dict[str, str]:
    """Return one label map with the effect of ``first`` followed by ``second``."""
    composed = {pattern: name and map_label(name, second) for pattern, name in first.items()}
    return composed | {pattern: name for pattern, name in second.items() if pattern not in first}


def check_known_labels(labels: Sequence[str], classes: Sequence[str], label_map: LabelMap) -> None:
    """Raise, with a suggested label map, if some ``labels`` are not among a model's ``classes``.

    ``label_map`` is the one that produced ``labels``, which the suggestion must include.
    """
    known_names = set(map(normalize_class_name, classes))
    unknown = [label for label in labels if normalize_class_name(label) not in known_names]
    if not unknown:
        return
    guesses = {label: _guess_class(label, classes) for label in unknown}
    covered_names = set(map(normalize_class_name, [*labels, *guesses.values()]))
    default = "" if known_names <= covered_names else "CLASS"
    # A pattern also matches the longer labels that list it as a finding, so those come first.
    additions = {name: guesses[name] or default for name in sorted(unknown, key=len, reverse=True)}
    suggestion = {p: name or None for p, name in compose_label_maps(label_map, additions).items()}
    raise InputError(
        f"The labels {format_list(unknown)} are not among the classes {format_list(classes)} of "
        "the model. Map each label to a class, or to nothing to leave out its rows, as in "
        f"`label_map={suggestion!r}`."
    )


def _guess_class(label: str, classes: Sequence[str]) -> str:
    """Return the only class that means the same as ``label`` or includes it, or else ""."""
    name = normalize_class_name(label)
    if is_covid_name(label) or name == "positive":
        matches = [other for other in classes if is_covid_name(other) or other == "positive"]
    elif name.isdigit():
        matches = []
    else:
        is_normal = is_normal_name(label) or name == "negative"
        words = re.split(r"[\W_]+", normalize_text(label))
        is_negated = bool(_NEGATION_PATTERN.search(" ".join(words)))
        matches = [
            other
            for other in classes
            if (is_normal and is_normal_name(other))
            or (not is_negated and normalize_text(other) in words)
        ] or [other for other in classes if _is_non_covid_name(other)]
    return matches[0] if len(matches) == 1 else ""


def _is_non_covid_name(name: str) -> bool:
    mentions_covid = bool(re.search(_DISEASE_PATTERN, normalize_text(name)))
    return normalize_text(name) == "negative" or (mentions_covid and not is_covid_name(name))


def find_class_index(
    classes: Sequence[object], requested: object = None, parameter: str = "`positive`"
) -> int | None:
    """Return the index of the ``requested`` class; by default, of the only one named like COVID.

    ``parameter`` is the source of ``requested``, for the error message.
    """
    if requested is None:
        matches = [index for index, name in enumerate(classes) if is_covid_name(name)]
        return matches[0] if len(matches) == 1 else None
    if requested in classes:
        return classes.index(requested)
    names = [normalize_class_name(name) for name in classes]
    if normalize_class_name(requested) not in names:
        raise InputError(f"{parameter} must be one of {format_list(classes)}; got {requested!r}.")
    return names.index(normalize_class_name(requested))
