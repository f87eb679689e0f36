// Calls to the server. The key is kept for this tab only.

export class Refusal extends Error {
  constructor({ message, code, param }, status) {
    super(message);
    this.code = code;
    this.param = param;
    this.status = status;
  }
}

export const key = () => sessionStorage.getItem("fitserve-key");
export const setKey = (text) => sessionStorage.setItem("fitserve-key", text.trim());

export async function call(path, options) {
  const headers = { "Content-Type": "application/json", ...(key() && { Authorization: `Bearer ${key()}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error ?? { message: `The server answered ${response.status}.` }, response.status);
}

/** Asked of /health, since polling any other route without a key would fill the server's log with refusals. */
export async function needsKey(signal) {
  const response = await fetch("health", { signal });
  // A proxy's own error is no answer from the server.
  if (!(await response.json()).status) throw new Error("The server did not answer.");
  return response.headers.has("WWW-Authenticate");
}

/** The chunks of a streamed chat completion. */
export async function* chatChunks(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The stream ended early.");
}
