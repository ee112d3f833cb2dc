// Which cases the worklist shows, and in what order.

import { getElement, isPressed } from "./dom.js";

const compareText = new Intl.Collator("en", { numeric: true }).compare;

// Each key sorts in ascending order. A case whose key is null comes last in both directions.
const SORT_KEYS = {
  index: (row) => row.index,
  probability: (row) => (row.probability === null ? null : -row.probability),
  name: (row) => row.name,
  prediction: (row) => row.prediction,
  label: (row) => row.label,
  unfamiliar: (row) => (row.unfamiliar === null ? null : -row.unfamiliar),
  mistake: (row) => (row.mistake === null ? null : -row.mistake),
  error: (row) => -Boolean(row.error),
};

export function selectRows(rows) {
  return rows.filter(createPredicate()).sort(createComparator());
}

function createPredicate() {
  const query = getElement("search").value.trim().toLowerCase();
  const className = getElement("class-filter").value;
  const flag = getElement("filters").elements.flag.value;
  const [min, max] = ["min-probability", "max-probability"].map(
    (id) => getElement(id).valueAsNumber / 100,
  );
  const hasRange = !(Number.isNaN(min) && Number.isNaN(max));
  return (row) =>
    row.name.toLowerCase().includes(query) &&
    (!className || row.prediction === className) &&
    (!flag || row[flag]) &&
    // A comparison with an empty field, which is NaN, is false.
    !(hasRange && (row.probability === null || row.probability < min || row.probability > max));
}

function createComparator() {
  const getKey = SORT_KEYS[getElement("sort-key").value];
  const sign = isPressed("reverse") ? -1 : 1;
  return (firstRow, secondRow) => {
    const [first, second] = [getKey(firstRow), getKey(secondRow)];
    if (first === null || second === null) return (first === null) - (second === null);
    return sign * (typeof first === "string" ? compareText(first, second) : first - second);
  };
}
