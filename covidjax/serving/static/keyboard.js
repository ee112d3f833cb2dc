// Keyboard shortcuts. The help dialog in index.html lists them.

import { getElement } from "./dom.js";

export function bindKeyboard(worklist, caseView) {
  const createClick = (id) => () => getElement(id).click();
  const actions = {
    arrowup: () => worklist.moveSelection(-1),
    arrowdown: () => worklist.moveSelection(1),
    arrowleft: (event) => caseView.moveSlice(-1, event.shiftKey),
    arrowright: (event) => caseView.moveSlice(1, event.shiftKey),
    s: createClick("suspicious-slice"),
    o: createClick("outline-layer"),
    h: createClick("heat-layer"),
    i: createClick("invert"),
    "+": createClick("zoom-in"),
    "=": createClick("zoom-in"),
    "-": createClick("zoom-out"),
    0: createClick("reset-view"),
    1: () => caseView.windowControls.applyPreset(0),
    2: () => caseView.windowControls.applyPreset(1),
    3: () => caseView.windowControls.applyPreset(2),
    "?": createClick("show-help"),
  };

  document.onkeydown = (event) => {
    const action = actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey || isHandledByTarget(event))
      return;
    event.preventDefault();
    action(event);
  };
  // After a mouse has used a control, the arrow keys must again move between cases and slices.
  let isPointerInput = false;
  addEventListener("pointerdown", () => (isPointerInput = true));
  addEventListener("keydown", () => (isPointerInput = false));
  addEventListener("change", ({ target }) => {
    if (isPointerInput && target.matches("select, [type=range], [type=radio]")) target.blur();
  });
}

function isHandledByTarget({ target, key }) {
  if (target.closest("dialog, select, [type=number]")) return true;
  if (target.matches("[type=search]")) return !["ArrowUp", "ArrowDown"].includes(key);
  return target.matches("[type=range], [type=radio]") && ["ArrowLeft", "ArrowRight"].includes(key);
}
