// The viewer's entry point, which connects its parts.

import { fetchJson, sendRequest } from "./api.js";
import { CaseView } from "./case-view.js";
import { createElement, getElement, setPressed, showError, showMessage } from "./dom.js";
import { bindGestures } from "./gestures.js";
import { bindKeyboard } from "./keyboard.js";
import { renderExplanations } from "./result.js";
import { bindUploads } from "./upload.js";
import { Worklist } from "./worklist.js";

const ZOOM_STEP = 1.4;

async function downloadPredictions() {
  const url = URL.createObjectURL(await (await sendRequest("predictions.csv")).blob());
  Object.assign(createElement("a"), { href: url, download: "predictions.csv" }).click();
  URL.revokeObjectURL(url);
}

async function removeUploads(worklist) {
  if (!confirm("Remove all uploaded cases and their results? Your own files are not changed."))
    return;
  await sendRequest("uploads", "DELETE");
  showMessage("");
  await worklist.refreshRows();
}

function selectTool(toolId) {
  for (const id of ["pan-tool", "window-tool"]) setPressed(id, id === toolId);
}

async function startViewer() {
  getElement("dismiss-message").onclick = () => showMessage("");
  const model = await fetchJson("model");
  const caseView = new CaseView(model);
  const worklist = new Worklist(model, (row) => caseView.showCase(row));
  const clickHandlers = {
    download: () => downloadPredictions().catch(showError),
    "remove-uploads": () => removeUploads(worklist).catch(showError),
    "show-help": () => getElement("help").showModal(),
    back: () => document.body.classList.remove("case-open"),
    "previous-case": () => worklist.moveSelection(-1),
    "next-case": () => worklist.moveSelection(1),
    "pan-tool": () => selectTool("pan-tool"),
    "window-tool": () => selectTool("window-tool"),
    "zoom-in": () => caseView.viewport.zoomImage(ZOOM_STEP),
    "zoom-out": () => caseView.viewport.zoomImage(1 / ZOOM_STEP),
    "reset-view": () => caseView.resetView(),
    "suspicious-slice": () => caseView.showSuspiciousSlice(),
  };
  for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
  renderExplanations(model);
  bindGestures(caseView);
  bindKeyboard(worklist, caseView);
  bindUploads(model.limits, async (ids) => {
    await worklist.refreshRows();
    if (ids.length === 1) worklist.openCase(ids[0]);
    else if (ids.length) worklist.selectCase(ids[0]);
  });
  addEventListener("focus", () => worklist.refreshRows()); // another tab may have changed it
  await worklist.refreshRows();
}

startViewer().catch(showError);
