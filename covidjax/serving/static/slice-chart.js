// A volume's slice slider, below a bar chart of each scored slice's probability.

import { formatProbability, getElement } from "./dom.js";

export class SliceChart {
  #chart = getElement("slice-chart");
  #slider = getElement("slice-slider");
  #cursor = null;
  #scores = new Map(); // by slice number
  #className = null;
  #isPending = false;

  constructor(model, onSelect) {
    this.model = model;
    this.#slider.oninput = () => onSelect(this.#slider.valueAsNumber);
    this.#chart.onpointerdown = this.#chart.onpointermove = (event) => {
      if (!event.buttons) return;
      const box = this.#chart.getBoundingClientRect();
      const position = 1 + ((event.clientX - box.x) / box.width) * (this.#slider.max - 1);
      const byDistance = [...this.#scores.keys()].sort(
        (a, b) => Math.abs(a - position) - Math.abs(b - position),
      );
      onSelect(byDistance[0] ?? Math.round(position));
    };
  }

  setCase(row, details) {
    const sliceCount = details.slice_count;
    this.#className = this.model.positive ?? row.prediction;
    this.#isPending = !row.prediction && !row.error;
    this.#scores = new Map(
      details.slices.map((item) => [item.slice, item.probabilities[this.#className]]),
    );
    this.#slider.max = sliceCount;
    getElement("suspicious-slice").textContent = row.suspicious_slice
      ? `Most suspicious: ${row.suspicious_slice}`
      : "";

    const threshold = this.model.threshold ?? 0.5;
    const numbers = [...this.#scores.keys()];
    const gaps = numbers.slice(1).map((number, index) => number - numbers[index]);
    const width = Math.min(0.8 * Math.min(...gaps), (sliceCount - 1) / 40);
    const bars = [...this.#scores].map(([number, probability]) => {
      const height = Math.max(probability, 0.03);
      const style = probability >= threshold ? "above" : "";
      return createShape("rect", {
        x: number - width / 2,
        y: 1 - height,
        width,
        height,
        class: style,
      });
    });
    const y = 1 - threshold;
    const thresholdLine = createShape("line", {
      x1: 1,
      x2: sliceCount,
      y1: y,
      y2: y,
      class: "threshold",
    });
    this.#cursor = createShape("line", { y1: 0, y2: 1.1, class: "cursor" });
    this.#chart.setAttribute("viewBox", `1 0 ${sliceCount - 1} 1`);
    this.#chart.replaceChildren(...bars, thresholdLine, this.#cursor);
    // The most probable of three or more classes can be below 50 %.
    if (this.model.threshold === null && this.model.classes.length > 2) thresholdLine.remove();
  }

  setSlice(number) {
    this.#slider.value = number;
    for (const name of ["x1", "x2"]) this.#cursor.setAttribute(name, number);
    const score = this.#scores.has(number)
      ? `${this.#className} ${formatProbability(this.#scores.get(number))}`
      : this.#isPending
        ? "scoring…"
        : "not scored";
    getElement("slice-score").textContent = `Slice ${number}: ${score}`;
  }

  /** Return the nearest scored slice after `number`, or before it if `step` is negative. */
  findScoredSlice(number, step) {
    const numbers = [...this.#scores.keys()];
    return (
      (step > 0
        ? numbers.find((other) => other > number)
        : numbers.findLast((other) => other < number)) ?? number
    );
  }
}

function createShape(tagName, attributes) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const attribute of Object.entries(attributes)) shape.setAttribute(...attribute);
  return shape;
}
