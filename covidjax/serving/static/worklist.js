// The list of cases. Only the rows in view are in the DOM.

import { fetchJson } from "./api.js";
import {
  clamp,
  createElement,
  createProbabilityBar,
  formatCount,
  formatProbability,
  getElement,
  isPressed,
  setPressed,
  showError,
  splitName,
} from "./dom.js";
import { selectRows } from "./filters.js";

const ROW_HEIGHT = 54;
const OVERSCAN_ROW_COUNT = 8;
const POLL_MILLISECONDS = 500;
const FLAG_TITLES = { error: "Error", mistake: "Mistake", unfamiliar: "Unfamiliar" };

export const isPending = (row) => row.prediction === null && row.error === null;

export class Worklist {
  #rows = new Map();
  #visibleRows = [];
  #revision = 0;
  #selectedId = null;
  #lastRefresh = Promise.resolve();
  #pollTimer;
  #scroller = getElement("scroller");

  /** `onSelect(row)` is called when the selected case, or its result, changes. */
  constructor(model, onSelect) {
    Object.assign(this, { model, onSelect });
    getElement("probability-title").textContent =
      `Probability of ${model.positive ?? "the prediction"}`;
    getElement("class-filter").append(...model.classes.map((name) => new Option(name, name)));
    const filters = getElement("filters");
    filters.onsubmit = (event) => event.preventDefault();
    filters.oninput = filters.onchange = () => {
      this.#scroller.scrollTop = 0;
      this.#renderList();
    };
    getElement("reverse").onclick = () => {
      setPressed("reverse", !isPressed("reverse"));
      filters.oninput();
    };
    this.#scroller.onscroll = () => this.#renderRows();
    new ResizeObserver(() => this.#renderRows()).observe(this.#scroller);
  }

  /** Fetch the changes, and continue to do so until every case is scored. */
  refreshRows() {
    this.#lastRefresh = this.#lastRefresh.then(() => this.#fetchChanges()).catch(showError);
    return this.#lastRefresh;
  }

  /** Select a case and, on a narrow screen, show it instead of the list. */
  openCase(id) {
    this.selectCase(id);
    document.body.classList.add("case-open");
  }

  selectCase(id) {
    this.#selectedId = id;
    const top = this.#findSelectedIndex() * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.#scroller;
    if (top >= 0) this.#scroller.scrollTop = clamp(scrollTop, top + ROW_HEIGHT - clientHeight, top);
    this.#renderRows();
    this.onSelect(this.#rows.get(id));
  }

  moveSelection(step) {
    const row =
      this.#visibleRows[clamp(this.#findSelectedIndex() + step, 0, this.#visibleRows.length - 1)];
    if (row) this.selectCase(row.id);
  }

  #findSelectedIndex() {
    return this.#visibleRows.findIndex((row) => row.id === this.#selectedId);
  }

  async #fetchChanges() {
    clearTimeout(this.#pollTimer);
    const changes = await fetchJson(`cases?since=${this.#revision}`);
    const selectedRow = this.#rows.get(this.#selectedId);
    this.#revision = changes.revision;
    if (changes.is_complete) this.#rows.clear();
    for (const row of changes.cases) {
      row.index = this.#rows.get(row.id)?.index ?? this.#rows.size;
      row.probability = row.probabilities?.[this.model.positive ?? row.prediction] ?? null;
      this.#rows.set(row.id, row);
    }
    if (changes.is_complete || changes.cases.length) this.#renderList();
    const newRow = this.#rows.get(this.#selectedId);
    if (!newRow) this.selectCase(this.#rows.keys().next().value);
    else if (newRow !== selectedRow) this.onSelect(newRow);
    if ([...this.#rows.values()].some(isPending)) {
      this.#pollTimer = setTimeout(() => this.refreshRows(), POLL_MILLISECONDS);
    }
  }

  #renderList() {
    const rows = [...this.#rows.values()];
    const countRows = (predicate) => rows.filter(predicate).length;
    this.#visibleRows = selectRows(rows);
    getElement("welcome").hidden = rows.length > 0;
    getElement("workspace").hidden = getElement("download").disabled = !rows.length;
    getElement("no-match").hidden = this.#visibleRows.length > 0;
    getElement("remove-uploads").hidden = !rows.some((row) => row.is_uploaded);
    getElement("label-sort-key").hidden = !rows.some((row) => row.label);
    // A count of 0 mistakes would mislead if no label can be compared with a prediction.
    const hasClassLabels = rows.some((row) => this.model.classes.includes(row.label));
    for (const element of document.querySelectorAll("[data-needs-class-labels]"))
      element.hidden = !hasClassLabels;
    getElement("count-all").textContent = rows.length;
    for (const flag in FLAG_TITLES)
      getElement(`count-${flag}`).textContent = countRows((row) => row[flag]);

    const doneCount = rows.length - countRows(isPending);
    const isScoring = doneCount < rows.length;
    Object.assign(getElement("scoring-progress"), {
      hidden: !isScoring,
      max: rows.length || 1,
      value: doneCount,
    });
    const shownCount = isScoring ? doneCount : this.#visibleRows.length;
    getElement("summary").textContent =
      (isScoring ? "Scored " : "") +
      (shownCount < rows.length ? `${shownCount.toLocaleString("en")} of ` : "") +
      formatCount(rows.length, "case");
    getElement("rows").style.height = `${this.#visibleRows.length * ROW_HEIGHT}px`;
    this.#renderRows();
  }

  #renderRows() {
    const start = Math.max(
      Math.floor(this.#scroller.scrollTop / ROW_HEIGHT) - OVERSCAN_ROW_COUNT,
      0,
    );
    const count = Math.ceil(this.#scroller.clientHeight / ROW_HEIGHT) + 2 * OVERSCAN_ROW_COUNT;
    const rows = this.#visibleRows.slice(start, start + count);
    const elements = rows.map((row, offset) => this.#renderRow(row, start + offset));
    // Replacing an element between the press and the release of a button would cancel the click.
    const { children } = getElement("rows");
    if (
      children.length !== elements.length ||
      elements.some((element, index) => element !== children[index])
    ) {
      getElement("rows").replaceChildren(...elements);
    }
    this.#scroller.setAttribute("aria-activedescendant", `row-${this.#selectedId}`);
    const index = this.#findSelectedIndex();
    getElement("previous-case").disabled = index < 1;
    getElement("next-case").disabled = index >= this.#visibleRows.length - 1;
  }

  #renderRow(row, index) {
    const { baseName, directory } = splitName(row.name);
    const badges = Object.entries(FLAG_TITLES)
      .filter(([flag]) => row[flag])
      .map(([flag, title]) => createElement("span", `badge ${flag}`, title));
    const labelOrDirectory = row.label ? `Label: ${row.label}` : directory;
    const details =
      row.error ?? [row.suspicious_slice && "Volume", labelOrDirectory].filter(Boolean).join(" · ");
    const emphasis = row.prediction && row.prediction === this.model.positive ? "positive" : "";
    const score = row.prediction
      ? [createProbabilityBar(row.probability), formatProbability(row.probability)]
      : [];
    const element = getElement(`row-${row.id}`) ?? createElement("div", "row");
    element.replaceChildren(
      createElement("span", "name", baseName),
      createElement("span", "details", ...badges, details),
      createElement("span", `score ${emphasis}`, ...score),
      createElement("span", `prediction ${emphasis}`, isPending(row) ? "Scoring…" : row.prediction),
    );
    Object.assign(element, { id: `row-${row.id}`, title: row.name, role: "option" });
    element.onclick = () => this.openCase(row.id);
    element.setAttribute("aria-selected", row.id === this.#selectedId);
    element.style.top = `${index * ROW_HEIGHT}px`;
    return element;
  }
}
