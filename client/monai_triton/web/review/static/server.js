// The calls to the command that serves this page.

const LATE_MS = 2500;
const KEEPALIVE_BYTES = 60_000; // browsers refuse to keep a larger request alive past its page
let reader = "";

export function callAs(name) {
  reader = name;
}

export const url = (route, values) => `api/${route}?${new URLSearchParams({ reader, ...values })}`;
export const about = (entry) => ({ case: entry.id, state: entry.state });

export async function call(route, values, options) {
  const reply = await fetch(url(route, values), options).catch(() => {
    throw new Error("monai-triton review does not answer; start it again, and open the address that it prints");
  });
  if (reply.ok || reply.status === 304) return reply;
  const { detail, code } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(typeof detail === "string" ? detail : reply.statusText), { code });
}

export const get = async (...request) => (await call(...request)).json();

export function post(route, value) {
  const body = new Blob([JSON.stringify(value)]);
  return get(route, {}, { method: "POST", headers: { "Content-Type": "application/json" }, body, keepalive: body.size < KEEPALIVE_BYTES });
}

// Waits for an answer however long that takes, since a suspended command acts on its requests later.
export function patiently(answer, onLate) {
  const timer = setTimeout(onLate, LATE_MS, "monai-triton review does not answer; it may be busy or suspended");
  return answer.finally(() => clearTimeout(timer));
}

// An entry's `state` is two tokens with a dot between them: one for its mask, and one for this reader's verdict.
export const maskOf = (entry) => entry.state.split(".")[0];
export const revisionOf = (entry) => entry.state.split(".")[1];
export const stateOf = (withMask, withVerdict) => `${maskOf(withMask)}.${revisionOf(withVerdict)}`;

// Fetches the cases, or gives null if nothing has changed since the listing that had this tag.
export async function listing(tag) {
  const reply = await call("cases", {}, { headers: { "If-None-Match": tag ?? "" } });
  return reply.status === 304 ? null : { ...(await reply.json()), tag: reply.headers.get("ETag") };
}
