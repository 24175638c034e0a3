// Requests to the server. Every URL is relative to the page's URL, which contains the token.

/** A failed or rejected request, with a message for the reviewer. */
export class RequestError extends Error {}

/** The server refused a write, because someone else has changed the state that it was based on. */
export class ConflictError extends RequestError {}

export async function sendRequest(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new RequestError(
      "That was not done, because sa-yolo review has stopped or cannot be reached. " +
        "Try again, or start it again and open its new link.",
    );
  }
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const message = isJson ? (await response.json()).message : await response.text();
  throw response.status === 409 ? new ConflictError(message) : new RequestError(message);
}

export async function getJson(url) {
  return (await sendRequest(url)).json();
}

/** `options` are those of fetch. With `keepalive` the request outlives the page, but its body must be small. */
export async function postJson(url, content = {}, options = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await sendRequest(url, { method: "POST", headers, body: JSON.stringify(content), ...options })).json();
}
