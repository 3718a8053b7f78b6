// The review: which case is open, the keys, and what the user says of it.

import { byId, element } from "./dom.js";
import { CaseList, measures, verdictClass, verdictText } from "./list.js";
import { Planes, WINDOWS } from "./planes.js";
import * as server from "./server.js";

const POLL_MS = 2000;
const list = new CaseList(open);
const planes = new Planes();
const note = byId("note");

let current; // the open case: {id, state, view, shown, maskSeen}
let notices = [];
let tag;
let oldNote = ""; // as it was when the user began to type
let writes = 0;
let drawing = Promise.resolve();
let saving = Promise.resolve(); // one at a time, so that they arrive in order

function warn(text, kind = "") {
  Object.assign(byId("alert"), { textContent: text, hidden: !text }).dataset.kind = kind;
}

function describe() {
  const entry = list.entries.get(current.id);
  const columns = entry.columns.filter(([, cell]) => cell).map((pair) => pair.join(": "));
  const edited = entry.edited || current.view?.edited ? ["edited"] : [];
  byId("name").textContent = entry.name;
  byId("name").title = current.view?.source ?? "";
  Object.assign(byId("verdict"), { textContent: verdictText(entry), className: verdictClass(entry) });
  byId("facts").textContent = [...edited, ...measures(entry), ...columns].join(" · ");
  const stale = entry.stale ? [`it was ${entry.verdict} with another mask, at ${entry.time}`] : [];
  const problems = [...stale, ...entry.problems, ...(current.view?.problems ?? []), ...notices];
  byId("problems").replaceChildren(...problems.map((text) => element("li", {}, text)));
  if (note.value === oldNote) note.value = oldNote = entry.note;
  byId("accept").disabled = !current.shown || !current.maskSeen;
  byId("reject").disabled = !current.shown;
  document.body.dataset.shown = current.shown ? current.id : "";
}

async function open(id) {
  if (id === undefined) return;
  if (id !== current?.id && note.value !== oldNote && !(await saveNote())) return;
  const entry = list.entries.get(id);
  const own = (current = { id, state: entry.state, shown: false });
  history.replaceState(null, "", `#${new URLSearchParams({ case: id })}`);
  list.select(id);
  planes.clear();
  cover("Loading…");
  describe();
  const ahead = list.entries.get(list.neighbour(1));
  server.forgetAllBut([entry, ahead].filter(Boolean));
  try {
    own.view = await server.load(entry);
    if (own !== current) return;
    describe(); // first, since this changes the room that the planes have
    if (ahead) server.load(ahead);
    await (drawing = drawing.catch(() => {}).then(() => own === current && draw(own, entry)));
    own.shown = true;
  } catch (error) {
    if (own === current) cover(error.message);
    own.state = undefined; // so that it is tried again
  }
  if (own === current) describe();
}

async function draw(own, entry) {
  const { view } = own;
  let drawn = view.volumes.includes("overlay") || (view.volumes.length && !view.thumbnail);
  if (drawn) {
    await planes.show(view).catch((error) => {
      drawn = false;
      view.problems.push(`the scan cannot be drawn (the viewer needs WebGL2): ${error.message}`);
    });
  }
  if (own !== current) return planes.clear();
  own.maskSeen = drawn ? view.volumes.includes("overlay") : view.thumbnail && view.as_in_thumbnail;
  if (drawn) byId("cover").hidden = true;
  else if (view.thumbnail) cover("Its thumbnail, from when it was last run", server.thumbnailUrl(entry));
  else cover("There is nothing to show");
}

function cover(text, picture) {
  byId("cover").hidden = false;
  byId("waiting").textContent = text;
  Object.assign(byId("thumbnail"), picture ? { src: picture, hidden: false } : { hidden: true });
}

// Resolves to whether it is on disk.
function save(own, said) {
  return (saving = saving.then(async () => {
    const name = list.entries.get(own.id)?.name;
    try {
      list.update(await server.judge(own, said));
      warn("");
      return true;
    } catch (error) {
      warn(`Not saved, for ${name}: ${error.message}`);
      return false;
    } finally {
      [writes, tag] = [writes + 1, undefined];
    }
  }));
}

let noting;
function saveNote() {
  if (note.value === oldNote) return true;
  const [own, text] = [current, note.value];
  return (noting ??= save({ id: own.id, state: "" }, { note: text, old_note: oldNote }).then((saved) => {
    noting = undefined;
    if (saved && own.id === current.id) oldNote = text;
    describe();
    return saved && saveNote();
  }));
}

async function judge(verdict) {
  const own = current;
  if (!own?.shown || own.judging) return;
  own.judging = true;
  const saved = (await saveNote()) && (await save(own, { verdict }));
  own.judging = false;
  describe();
  const typing = document.activeElement === note; // the rest would go to the next case
  if (saved && verdict && own === current && !typing) open(list.neighbour(1));
}

async function refresh() {
  const before = writes;
  const fresh = await server.listing(tag);
  if (byId("alert").dataset.kind === "listing") warn("");
  if (fresh && writes === before) { // else it may be older than what this page has written
    ({ tag, notices } = fresh);
    byId("folder").textContent = fresh.folder;
    document.title = `Review ${fresh.folder}`;
    list.set(fresh.cases);
  }
  const asked = current?.id ?? new URLSearchParams(location.hash.slice(1)).get("case");
  if (!list.entries.has(asked)) {
    if (note.value !== oldNote) warn(`The case was renamed or removed, so this note was not saved: ${note.value}`);
    note.value = oldNote;
    note.blur();
    open(list.firstOpen);
  } else if (list.entries.get(asked).state !== current?.state) open(asked);
  else describe();
  return fresh?.checking;
}

async function poll() {
  const more = await refresh().catch((error) => {
    if (byId("alert").hidden) warn(error.message, "listing");
  });
  setTimeout(poll, more ? 100 : POLL_MS);
}

const click = (id) => () => byId(id).click();
const KEYS = {
  a: click("accept"),
  r: click("reject"),
  u: click("undo"),
  m: click("mask"),
  e: click("reference"),
  n: () => note.focus(),
  "/": () => byId("search").focus(),
  ...Object.fromEntries(WINDOWS.map((_, index) => [index + 1, () => planes.setWindow(index)])),
};
const REPEATING_KEYS = {
  arrowright: click("next"),
  arrowleft: click("previous"),
  j: click("next"),
  k: click("previous"),
  arrowup: () => planes.scroll(1),
  arrowdown: () => planes.scroll(-1),
};

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches("textarea, [type=search]")) {
    if (key !== "escape" && (key !== "enter" || event.shiftKey)) return;
    event.target.blur();
  } else if (REPEATING_KEYS[key] && !event.target.matches("select")) REPEATING_KEYS[key]();
  else if (!KEYS[key]) return;
  else if (!event.repeat) KEYS[key]();
  event.preventDefault();
});
for (const menu of document.querySelectorAll("select")) menu.addEventListener("change", () => menu.blur());
byId("accept").onclick = () => judge("accepted");
byId("reject").onclick = () => judge("rejected");
byId("undo").onclick = () => judge("");
byId("next").onclick = () => open(list.neighbour(1));
byId("previous").onclick = () => open(list.neighbour(-1));
note.onblur = saveNote;
window.addEventListener("pagehide", saveNote);
window.addEventListener("beforeunload", (event) => note.value !== oldNote && event.preventDefault());
poll();
