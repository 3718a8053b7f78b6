// The calls to the command that serves this page.

const LATE_MS = 2500;

async function call(path, options) {
  const reply = await fetch(path, options).catch(() => {
    throw new Error("monai-triton review does not answer; start it again, and open the address that it prints");
  });
  if (reply.ok || reply.status === 304) return reply;
  const { detail, code } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(typeof detail === "string" ? detail : reply.statusText), { code });
}

// Waits for an answer however long that takes, since a suspended command acts on its requests later.
export function patiently(answer, onLate) {
  const timer = setTimeout(onLate, LATE_MS, "monai-triton review does not answer; it may be busy or suspended");
  return answer.finally(() => clearTimeout(timer));
}

// An entry's `state` is two tokens with a dot between them: one for its mask, and one for its verdict.
export const maskOf = (entry) => entry.state.split(".")[0];
export const revisionOf = (entry) => entry.state.split(".")[1];
export const stateOf = (withMask, withVerdict) => `${maskOf(withMask)}.${revisionOf(withVerdict)}`;

const url = (route, entry, more) =>
  `api/${route}?${new URLSearchParams({ case: entry.id, state: entry.state, ...more })}`;

export const thumbnailUrl = (entry) => url("thumbnail", entry);

// Fetches the cases, or gives null if nothing has changed since the listing that had this tag.
export async function listing(tag) {
  const reply = await call("api/cases", { headers: { "If-None-Match": tag ?? "" } });
  return reply.status === 304 ? null : { ...(await reply.json()), tag: reply.headers.get("ETag") };
}

export async function save(entry, change) {
  const body = JSON.stringify({ case: entry.id, state: entry.state, ...change });
  const headers = { "Content-Type": "application/json" };
  return (await call("api/verdicts", { method: "POST", headers, body, keepalive: true })).json();
}

const loads = new Map();

// A case's key changes whenever there may be something else to draw.
export const keyOf = (entry) => [maskOf(entry), entry.missing, entry.score, entry.id].join();

// Fetches a case's facts and volumes. A second call shares the first one's download.
export function load(entry) {
  const key = keyOf(entry);
  if (!loads.has(key)) {
    const abort = new AbortController();
    const view = download(entry, abort.signal);
    view.catch(() => loads.get(key)?.view === view && loads.delete(key));
    loads.set(key, { view, abort });
  }
  return loads.get(key).view;
}

export function forgetAllBut(entries) {
  const kept = entries.map(keyOf);
  for (const [key, { abort }] of loads) {
    if (!kept.includes(key)) {
      abort.abort();
      loads.delete(key);
    }
  }
}

async function download(entry, signal) {
  const view = await (await call(url("view", entry), { signal })).json();
  view.files = {};
  for (const name of view.volumes) {
    view.files[name] = await (await call(url("volume", entry, { name }), { signal })).arrayBuffer();
  }
  return view;
}
