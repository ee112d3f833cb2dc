// Files and directories from the pickers or from a drop.

import { postFiles } from "./api.js";
import { formatCount, getElement, showError, showMessage } from "./dom.js";

/** Call `onUpload` with the ids of the new cases after each upload. */
export function bindUploads(limits, onUpload) {
  async function uploadFiles(allItems) {
    const items = allItems.filter(({ file }) => !file.name.startsWith("."));
    checkLimits(items, limits);
    const description = formatCount(items.length, "file");
    const { ids, notes } = await postFiles(items, (fraction) =>
      showMessage(
        fraction < 1
          ? `Uploading ${description}: ${Math.floor(100 * fraction)} %`
          : `Reading ${description}…`,
      ),
    );
    showMessage(notes.join("\n"));
    await onUpload(ids);
  }

  for (const [buttonId, inputId] of [
    ["add-files", "file-input"],
    ["drop-target", "file-input"],
    ["add-directory", "directory-input"],
  ]) {
    const input = getElement(inputId);
    getElement(buttonId).onclick = () => input.click();
    input.onchange = () => {
      const items = [...input.files].map((file) => ({
        path: file.webkitRelativePath || file.name,
        file,
      }));
      input.value = "";
      uploadFiles(items).catch(showError);
    };
  }

  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", event.dataTransfer.types.includes("Files"));
  };
  document.ondragleave = (event) =>
    event.relatedTarget || document.body.classList.remove("dragging");
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    if (!items.length) return;
    Promise.all(items.map(listDroppedFiles))
      .then((lists) => uploadFiles(lists.flat()))
      .catch(showError);
  };
}

function checkLimits(items, limits) {
  if (!items.length) throw new Error("There are no files to add.");
  const byteCount = items.reduce((sum, { file }) => sum + file.size, 0);
  if (items.length > limits.request_files || byteCount > limits.request_bytes) {
    const describeSize = (files, bytes) =>
      `${formatCount(files, "file")} and ${(bytes / 1e9).toFixed(1)} GB`;
    throw new Error(
      `One upload may have ${describeSize(limits.request_files, limits.request_bytes)}; this one has ` +
        `${describeSize(items.length, byteCount)}. Add fewer files at a time.`,
    );
  }
}

function listDroppedFiles(item) {
  const entry = item.webkitGetAsEntry();
  if (entry) return listEntryFiles(entry);
  const file = item.getAsFile(); // a file that is not on disk, such as an attachment
  return [{ path: file.name, file }];
}

async function listEntryFiles(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ path: entry.fullPath.slice(1), file }];
  }
  const reader = entry.createReader();
  const entries = [];
  // Each call returns only a part of a large directory.
  for (
    let batch;
    (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length;
  ) {
    entries.push(...batch);
  }
  return (await Promise.all(entries.map(listEntryFiles))).flat();
}
