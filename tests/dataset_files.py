"""A sample manifest, and writers of CSV files and directory trees for the tests."""

from covidjax import load_dataset

MANIFEST_COLUMNS = {
    "path": ["a/1.png", "a/2 é.png", "b/3.png"],
    "label": ["COVID", "COVID", "NA"],
    "patient": ["007", "007", "7"],
}
MANIFEST_ROWS = list(zip(*MANIFEST_COLUMNS.values(), strict=True))
MANIFEST_CSV = "".join(",".join(row) + "\n" for row in [MANIFEST_COLUMNS.keys(), *MANIFEST_ROWS])


def load_csv_text(directory, text):
    """Write ``text`` to a CSV file in ``directory``, keeping its line endings, and load it."""
    file = directory / "sheet.csv"
    file.write_bytes(text.encode())
    return load_dataset(file)


def create_empty_files(directory, *relative_paths):
    for relative_path in relative_paths:
        file = directory / relative_path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
