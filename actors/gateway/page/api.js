// Requests to the gateway, and the keys that go with them.

const TIMEOUT_MS = 5000;

// A browser that blocks storage throws on any access, and then the keys last until a reload.
function withStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}

const stored = (kind) => withStorage((storage) => storage.getItem(`dynamo-${kind}-key`)) ?? "";

export const keys = { admin: stored("admin"), api: stored("api") };

export function setKey(kind, key) {
  keys[kind] = key;
  withStorage((storage) => storage.setItem(`dynamo-${kind}-key`, key));
}

export const authorization = (kind) => (keys[kind] ? { Authorization: `Bearer ${keys[kind]}` } : {});

// Resolves to {status, body}. Only a 200 has a body, and the status is 0 if no whole answer came.
export async function get(path, kind, parse = JSON.parse) {
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const reply = await fetch(path, { headers: authorization(kind), cache: "no-store", signal });
    const text = await reply.text();
    return { status: reply.status, body: reply.ok ? parse(text) : null };
  } catch {
    return { status: 0, body: null };
  }
}

// Yields the JSON of each server-sent event, up to [DONE].
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let finished = false;
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") finished = true;
      else yield JSON.parse(data);
    }
  }
  if (!finished) throw new Error("The stream ended early.");
}
