// The HTTP client for the server's API.

export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasToken = () => localStorage.getItem("token") !== null;
export const saveToken = (token) => localStorage.setItem("token", token);

/** Returns `path` with the non-empty entries of `query` as its query string. */
export function buildUrl(path, query = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return parameters.size ? `${path}?${parameters}` : path;
}

async function sendRequest(url, options) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const response = await fetch(url, { headers, ...options }).catch(() => {
    throw new ApiError(0, "The server is not responding. Is engine ui still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ detail: response.statusText }));
  throw new ApiError(response.status, body.detail);
}

export const getJson = async (path, query) => (await sendRequest(buildUrl(path, query))).json();
export const postJson = async (url, body = {}) =>
  (await sendRequest(url, { method: "POST", body: JSON.stringify(body) })).json();

/** Yields the server-sent events at `url`. `EventSource` cannot be used, because it cannot send the token. */
export async function* streamEvents(url, signal) {
  const reader = (await sendRequest(url, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
  }
}

/** Calls `callback` every `intervalMs` while the page is visible, until `signal` aborts. Calls never overlap. */
export async function startPolling(callback, intervalMs, signal, onError) {
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    if (signal.aborted) return;
    if (!document.hidden) await callback().catch(onError);
  }
}
