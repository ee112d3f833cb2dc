// The canvas: zoom, pan, and the composition of its layers.

import { clamp, getElement } from "./dom.js";
import { renderScan } from "./layers.js";

const MIN_ZOOM = 0.5;
const MAX_ZOOM = 32;
const OUTLINE_COLOR = "#4cc9e8";

export class Viewport {
  canvas = getElement("image");
  #scanCanvas = document.createElement("canvas");
  #rendered = {};
  #scene = {};
  #zoom = 1;
  #offset = { x: 0, y: 0 }; // of the image's center from the canvas's, in CSS pixels
  #pointer = null;
  #frameRequest;

  constructor() {
    new ResizeObserver(() => this.#scheduleFrame()).observe(this.canvas);
  }

  /** Show `{pixels, window, unit, outline, heatmap, heatOpacity}`. Without pixels it is blank. */
  setScene(scene) {
    this.#scene = scene;
    this.#scheduleFrame();
  }

  /** Show the value under a point, given from the canvas's center, or none for null. */
  setPointer(point) {
    this.#pointer = point;
    this.#renderReadouts();
  }

  /** Zoom by `factor`. The image stays fixed at `point`. */
  zoomImage(factor, point = { x: 0, y: 0 }) {
    const zoom = clamp(this.#zoom * factor, MIN_ZOOM, MAX_ZOOM);
    const growth = zoom / this.#zoom - 1;
    this.#zoom = zoom;
    this.panImage(growth * (this.#offset.x - point.x), growth * (this.#offset.y - point.y));
  }

  panImage(deltaX, deltaY) {
    if (!this.#scene.pixels) return;
    // The canvas's center stays inside the image, so that the image cannot be lost.
    const { width, height } = this.#getImageBox();
    this.#offset = {
      x: clamp(this.#offset.x + deltaX, -width / 2, width / 2),
      y: clamp(this.#offset.y + deltaY, -height / 2, height / 2),
    };
    this.#scheduleFrame();
  }

  resetTransform() {
    this.#zoom = 1;
    this.#offset = { x: 0, y: 0 };
    this.#scheduleFrame();
  }

  /** Return the image's box in CSS pixels from the canvas's center. At zoom 1 it fits. */
  #getImageBox() {
    const { pixels } = this.#scene;
    const { clientWidth, clientHeight } = this.canvas;
    const scale = this.#zoom * Math.min(clientWidth / pixels.width, clientHeight / pixels.height);
    const [width, height] = [scale * pixels.width, scale * pixels.height];
    return { x: this.#offset.x - width / 2, y: this.#offset.y - height / 2, width, height, scale };
  }

  #scheduleFrame() {
    cancelAnimationFrame(this.#frameRequest);
    this.#frameRequest = requestAnimationFrame(() => this.#drawFrame());
  }

  #drawFrame() {
    const { canvas } = this;
    const { pixels, window, outline, heatmap, heatOpacity } = this.#scene;
    canvas.width = canvas.clientWidth * devicePixelRatio; // this also clears it
    canvas.height = canvas.clientHeight * devicePixelRatio;
    this.#renderReadouts();
    if (!pixels) return;
    if (pixels !== this.#rendered.pixels || window !== this.#rendered.window) {
      renderScan(this.#scanCanvas, pixels, window);
      this.#rendered = { pixels, window };
    }
    const { x, y, width, height } = this.#getImageBox();
    const context = canvas.getContext("2d");
    context.setTransform(
      devicePixelRatio,
      0,
      0,
      devicePixelRatio,
      canvas.width / 2,
      canvas.height / 2,
    );
    context.imageSmoothingQuality = "high";
    context.drawImage(this.#scanCanvas, x, y, width, height);
    if (heatmap) {
      context.globalAlpha = heatOpacity;
      context.drawImage(heatmap, x, y, width, height);
      context.globalAlpha = 1;
    }
    if (outline) {
      const path = new Path2D();
      path.addPath(outline, new DOMMatrix([width, 0, 0, height, x, y]));
      Object.assign(context, { strokeStyle: OUTLINE_COLOR, lineWidth: 1.5 }).stroke(path);
    }
  }

  #renderReadouts() {
    const { pixels, window, unit } = this.#scene;
    getElement("window-readout").textContent = pixels
      ? `W ${Math.round(window.width)}  L ${Math.round(window.center)} ${unit}`
      : "";
    getElement("zoom-readout").textContent = pixels
      ? `${this.#formatPointerValue()}Zoom ${this.#zoom.toFixed(1)}×`
      : "";
  }

  #formatPointerValue() {
    const { pixels, unit } = this.#scene;
    if (!this.#pointer) return "";
    const box = this.#getImageBox();
    const [column, row] = ["x", "y"].map((axis) =>
      Math.floor((this.#pointer[axis] - box[axis]) / box.scale),
    );
    if (column < 0 || column >= pixels.width || row < 0 || row >= pixels.height) return "";
    return `${Math.round(pixels.slope * pixels.values[row * pixels.width + column] + pixels.intercept)} ${unit}\n`;
  }
}
