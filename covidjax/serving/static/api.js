// Requests to the server, with its token if it has one.

const NO_CONNECTION = "The server does not respond. It may have been stopped.";

const urlToken = location.hash.match(/^#token=(.+)/)?.[1];
if (urlToken) {
  sessionStorage.setItem("token", decodeURIComponent(urlToken));
  history.replaceState(null, "", location.pathname);
}
addEventListener("hashchange", () => location.reload());
const token = sessionStorage.getItem("token");
const headers = token ? { Authorization: `Bearer ${token}` } : {};

/** Return the response for a path below v1/, or throw an error with the server's message. */
export async function sendRequest(path, method = "GET") {
  const response = await fetch(`v1/${path}`, { method, headers }).catch(() => {
    throw new Error(NO_CONNECTION);
  });
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

export const fetchJson = async (path) => (await sendRequest(path)).json();

export async function fetchPixels(path) {
  const response = await sendRequest(path);
  const [width, slope, intercept] = ["Width", "Slope", "Intercept"].map((name) =>
    Number(response.headers.get(`X-${name}`)),
  );
  const values = new Uint16Array(await response.arrayBuffer());
  return { values, width, height: values.length / width, slope, intercept };
}

/** Add `{path, file}` items to the worklist. Unlike fetch, XMLHttpRequest reports progress. */
export function postFiles(items, onProgress) {
  const form = new FormData();
  for (const { path, file } of items) form.append("files", file, path);
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", "v1/cases");
    request.responseType = "json";
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error(`The upload failed. ${NO_CONNECTION}`));
    request.onload = () =>
      request.status < 300
        ? resolve(request.response)
        : reject(new Error(request.response?.detail));
    request.send(form);
  });
}
