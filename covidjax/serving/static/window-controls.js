// Window and level: the sliders, the CT presets and dragging.

import { clamp, createElement, getElement } from "./dom.js";

const CT_PRESETS = { Lung: [-600, 1500], Mediastinum: [40, 400], Bone: [400, 1800] };
const HOUNSFIELD_RANGE = { minCenter: -1100, maxCenter: 1500, maxWidth: 4000 };
const PERCENT_RANGE = { minCenter: 0, maxCenter: 100, maxWidth: 200 };
const DRAG_PIXELS_PER_RANGE = 1000;

export class WindowControls {
  window = { center: 50, width: 100, isInverted: false };
  #details = null;
  #range = PERCENT_RANGE;
  #centerSlider = getElement("window-center");
  #widthSlider = getElement("window-width");

  constructor(onChange) {
    this.onChange = onChange;
    this.#centerSlider.oninput = this.#widthSlider.oninput = () =>
      this.#setWindow(this.#centerSlider.valueAsNumber, this.#widthSlider.valueAsNumber);
    getElement("invert").onchange = () => this.#setWindow(this.window.center, this.window.width);
    Object.keys(CT_PRESETS).forEach((name, index) => {
      const button = createElement("button", "", name);
      button.onclick = () => this.applyPreset(index);
      getElement("presets").append(button);
    });
  }

  /** Adopt a case's units. A CT window is kept from one CT scan to the next. */
  setCase(details) {
    const keepsWindow = details.is_hounsfield && this.#details?.is_hounsfield;
    this.#details = details;
    this.#range = details.is_hounsfield ? HOUNSFIELD_RANGE : PERCENT_RANGE;
    getElement("presets").hidden = !details.is_hounsfield;
    Object.assign(this.#centerSlider, { min: this.#range.minCenter, max: this.#range.maxCenter });
    this.#widthSlider.max = this.#range.maxWidth;
    if (!keepsWindow) this.resetWindow();
  }

  resetWindow() {
    getElement("invert").checked = false;
    if (this.#details) this.#setWindow(...this.#details.window);
  }

  applyPreset(index) {
    if (this.#details?.is_hounsfield) this.#setWindow(...Object.values(CT_PRESETS)[index]);
  }

  /** A drag to the right widens the window, and a drag downward darkens the image. */
  dragWindow(deltaX, deltaY) {
    const { minCenter, maxCenter, maxWidth } = this.#range;
    this.#setWindow(
      clamp(
        this.window.center + (deltaY * (maxCenter - minCenter)) / DRAG_PIXELS_PER_RANGE,
        minCenter,
        maxCenter,
      ),
      clamp(this.window.width + (deltaX * maxWidth) / DRAG_PIXELS_PER_RANGE, 1, maxWidth),
    );
  }

  #setWindow(center, width) {
    this.window = { center, width, isInverted: getElement("invert").checked };
    this.#centerSlider.value = center;
    this.#widthSlider.value = width;
    Object.values(CT_PRESETS).forEach((preset, index) =>
      getElement("presets").children[index].setAttribute(
        "aria-pressed",
        preset[0] === center && preset[1] === width,
      ),
    );
    this.onChange();
  }
}
