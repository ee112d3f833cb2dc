// The open case: which slice and layers are shown, and their loading.

import { fetchJson, fetchPixels } from "./api.js";
import { clamp, createElement, getElement, isPressed, setPressed, splitName } from "./dom.js";
import { createOutlinePath, renderHeatmap } from "./layers.js";
import { Loader } from "./loader.js";
import { renderResult } from "./result.js";
import { SliceChart } from "./slice-chart.js";
import { Viewport } from "./viewport.js";
import { WindowControls } from "./window-controls.js";

const MAX_CACHED_SLICES = 400;
const PREFETCH_OFFSETS = [1, -1, 2, -2, 3, -3];
const HEATMAP_DELAY_MILLISECONDS = 150; // so that scrolling does not start a computation per slice

export class CaseView {
  #row = null;
  #details = null;
  #sliceNumber = 1;
  #isSliceChosen = false;
  #shownPath = null; // the last slice that has loaded stays in view until the next one has
  #heatmapTimer;
  #render = () => this.#renderScene();
  // A row is the key, because its details are fetched again once it is scored.
  #detailsLoader = new Loader(
    (row) => fetchJson(`cases/${row.id}`),
    () => this.#applyDetails(),
    1,
  );
  #pixels = new Loader((path) => fetchPixels(`${path}/pixels`), this.#render, MAX_CACHED_SLICES);
  #outlines = new Loader(
    (path) => fetchLayer(`${path}/outlines`, createOutlinePath),
    this.#render,
    MAX_CACHED_SLICES,
  );
  #heatmaps = new Loader(
    (path) => fetchLayer(path, renderHeatmap),
    this.#render,
    MAX_CACHED_SLICES,
  );

  constructor(model) {
    this.model = model;
    this.viewport = new Viewport();
    this.windowControls = new WindowControls(this.#render);
    this.sliceChart = new SliceChart(model, (number) => this.selectSlice(number));
    getElement("heat-class").append(...model.classes.map((name) => new Option(name, name)));
    getElement("heat-class").value = model.positive ?? "";
    getElement("heat-class").onchange = () => this.#loadSlice();
    getElement("heat-opacity").oninput = this.#render;
    for (const id of ["outline-layer", "heat-layer"]) {
      getElement(id).onclick = () => {
        setPressed(id, !isPressed(id));
        this.#loadSlice();
      };
    }
  }

  get isVolume() {
    return this.#details?.slice_count > 1;
  }

  /** Show a worklist row, or nothing. For the case that is already open, the view is kept. */
  showCase(row) {
    if (row?.id !== this.#row?.id) {
      this.#details = this.#shownPath = null;
      this.#isSliceChosen = false;
      for (const loader of [this.#pixels, this.#outlines, this.#heatmaps]) loader.clearValues();
      this.viewport.resetTransform();
    }
    this.#row = row;
    if (!row) return;
    const { baseName, directory } = splitName(row.name);
    getElement("case-name").replaceChildren(baseName, createElement("small", "", directory));
    getElement("case-name").title = row.name;
    renderResult(this.model, row);
    this.#detailsLoader.requestValues(row);
    this.#applyDetails();
  }

  selectSlice(number) {
    if (!this.isVolume || !number) return;
    this.#sliceNumber = clamp(number, 1, this.#details.slice_count);
    this.#isSliceChosen = true;
    this.#loadSlice();
  }

  moveSlice(step, skipsUnscored = false) {
    const number = this.#sliceNumber;
    this.selectSlice(skipsUnscored ? this.sliceChart.findScoredSlice(number, step) : number + step);
  }

  showSuspiciousSlice() {
    this.selectSlice(this.#row?.suspicious_slice);
  }

  resetView() {
    this.viewport.resetTransform();
    this.windowControls.resetWindow();
  }

  #applyDetails() {
    const details = this.#detailsLoader.getValue(this.#row);
    if (details?.slice_count) {
      const isNewCase = !this.#details;
      this.#details = details;
      if (!this.#isSliceChosen)
        this.#sliceNumber = this.#row.suspicious_slice ?? Math.ceil(details.slice_count / 2);
      if (isNewCase) this.windowControls.setCase(details);
      if (this.isVolume) this.sliceChart.setCase(this.#row, details);
    }
    getElement("slices").hidden = !this.isVolume;
    this.#loadSlice();
  }

  #getSlicePath(number = this.#sliceNumber) {
    return `cases/${this.#row.id}/slices/${number}`;
  }

  /** Return the class that the heat map explains; null if none is to be shown. */
  #getHeatClass() {
    return isPressed("heat-layer") && this.#row.prediction
      ? getElement("heat-class").value || this.#row.prediction
      : null;
  }

  #getHeatmapPath(slicePath) {
    return `${slicePath}/heatmaps/${this.model.classes.indexOf(this.#getHeatClass())}`;
  }

  #loadSlice() {
    clearTimeout(this.#heatmapTimer);
    if (this.#details) {
      const path = this.#getSlicePath();
      const neighbors = PREFETCH_OFFSETS.map((offset) => this.#sliceNumber + offset)
        .filter((number) => number >= 1 && number <= this.#details.slice_count)
        .map((number) => this.#getSlicePath(number));
      this.#pixels.requestValues(path, ...neighbors);
      this.#outlines.requestValues(
        ...(isPressed("outline-layer") ? [path, ...neighbors.slice(0, 2)] : []),
      );
      if (this.#getHeatClass()) {
        const heatmapPath = this.#getHeatmapPath(path);
        this.#heatmapTimer = setTimeout(
          () => this.#heatmaps.requestValues(heatmapPath),
          HEATMAP_DELAY_MILLISECONDS,
        );
      }
      if (this.isVolume) this.sliceChart.setSlice(this.#sliceNumber);
    }
    this.#renderScene();
  }

  #renderScene() {
    if (!this.#row) return;
    if (this.#details && this.#pixels.getValue(this.#getSlicePath()))
      this.#shownPath = this.#getSlicePath();
    const pixels = this.#pixels.getValue(this.#shownPath);
    const failure = pixels instanceof Error ? pixels : this.#detailsLoader.getValue(this.#row);
    const reason = failure?.detail ?? failure?.message;
    const isShown = Boolean(pixels) && !reason;
    const outline = isPressed("outline-layer") ? this.#outlines.getValue(this.#shownPath) : false;
    const heatmap = this.#getHeatClass()
      ? this.#heatmaps.getValue(this.#getHeatmapPath(this.#shownPath))
      : false;
    const getDrawable = (layer) => (layer instanceof Error ? null : layer);
    this.viewport.setScene({
      pixels: isShown && pixels,
      window: this.windowControls.window,
      unit: this.#details?.is_hounsfield ? "HU" : "%",
      outline: getDrawable(outline),
      heatmap: getDrawable(heatmap),
      heatOpacity: getElement("heat-opacity").valueAsNumber,
    });
    const setText = (id, text) => (getElement(id).textContent = text || "");
    setText(
      "viewport-message",
      reason ? `This scan cannot be displayed:\n${reason}` : !isShown && "Loading…",
    );
    setText(
      "slice-readout",
      isShown &&
        this.isVolume &&
        `Slice ${this.#shownPath.split("/").at(-1)} of ${this.#details.slice_count}`,
    );
    setText("layer-readout", isShown && describeLayers(outline, heatmap, this.#getHeatClass()));
  }
}

/** Resolve to the rendered layer, or to null if it is empty because there are no lungs. */
async function fetchLayer(path, renderLayer) {
  const values = await fetchJson(path);
  return values.length ? renderLayer(values) : null;
}

/** A layer is false if it is off, and undefined while it loads. */
function describeLayers(outline, heatmap, heatClass) {
  const error = [outline, heatmap].find((layer) => layer instanceof Error);
  if (error) return `A layer is missing: ${error.message}`;
  if (heatmap) return `Heat map: evidence for ${heatClass}`;
  if (outline === null || heatmap === null) return "No lungs found";
  return heatmap === undefined && "Computing the heat map…";
}
