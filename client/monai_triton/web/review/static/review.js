// The review: opens a case, keeps it in step with the folder, and gives each key and button its job.

import { byId, element, hint, warn } from "./dom.js";
import { describeCase } from "./header.js";
import { listen } from "./keys.js";
import { CaseList } from "./list.js";
import * as loading from "./loading.js";
import { WINDOWS } from "./look.js";
import { describeAgreement, introduce } from "./readers.js";
import { Saving } from "./saving.js";
import * as server from "./server.js";
import { Strokes } from "./strokes.js";
import { Tools } from "./tools.js";
import { SEEN_MS, sleep, verdictsOf } from "./verdicts.js";
import { Viewer } from "./viewer.js";

const POLL_MS = 2000;
const list = new CaseList(open);
const viewer = new Viewer();
const strokes = new Strokes(viewer, {
  onSaved(opened, saved) {
    Object.assign(opened, { key: undefined, state: server.stateOf(saved, opened) });
    list.update({ id: opened.id, state: server.stateOf(saved, list.entries.get(opened.id) ?? opened), drafts: [] });
    saving.count += 1; // so that no listing from before the save is shown
  },
  refresh: () => refresh().catch(() => {}),
  reopen: () => show(list.entries.get(current.id)),
});
const tools = new Tools(viewer, strokes);
const saving = new Saving(list);
const verdicts = verdictsOf(list, saving, {
  get current() {
    return current;
  },
  open,
  refresh,
  describe,
  hasStrokes: () => strokes.unsaved || viewer.isDragging,
});

// The open case: {id, key, state, view, drawn, error, refusal, seenAt, cameFrom, gotVerdict}. Its `state` keeps
// the verdict that it was opened with, so that the server refuses to replace one that came since.
let current;
let listed = {}; // the last listing: its tag, its number, and how many saves had ended before it
let asked = 0; // how many listings were asked for

function describe() {
  if (viewer.isDragging) return; // a new line of text would move the planes under the pointer
  const entry = list.entries.get(current?.id);
  saving.showNote(entry);
  byId("accept").disabled = !entry || !current.seenAt || Boolean(current.refusal);
  byId("accept").title = current?.refusal ?? "";
  byId("reject").disabled = !entry || !current.seenAt;
  document.body.dataset.shown = entry && current.seenAt ? entry.id : "";
  verdicts.describe();
  describeCase(entry, current?.view, entry ? list.modelsOf(entry) : []);
}

async function open(id, cameFrom) {
  if (id === undefined) return;
  const again = id === current?.id;
  if (!again && list.entries.has(current?.id)) {
    if (saving.note() !== true && !(await saving.note())) return;
    if (strokes.unsaved && !(await strokes.mayLeave())) return hint("This case stays open, since its last strokes are not kept yet.");
  }
  const entry = list.entries.get(id);
  if (!entry || (again && current.key === loading.keyOf(entry))) return;
  if (!(again && current.drawn && (await staysOnScreen(current, entry)))) await show(entry, cameFrom);
}

// The open case's files have changed. Resolves to whether the screen stays as it is: it has the same voxels, or strokes.
async function staysOnScreen(opened, entry) {
  const view = await loading.view(entry).catch(() => {});
  if (opened !== current || !view || strokes.isSaving || !opened.seenAt) return true;
  if (loading.keyOf(entry) !== loading.keyOf(list.entries.get(entry.id) ?? entry)) return true; // they have changed again
  const rest = ({ volumes, labels, acceptable }) => JSON.stringify([volumes.reference, labels.length, acceptable]);
  if (strokes.isOf(view) && rest(view) === rest(opened.view)) {
    Object.assign(opened, { view, key: loading.keyOf(entry), state: server.stateOf(entry, opened) });
    describe();
    return true;
  }
  if (strokes.unsaved && !strokes.isOf(view)) strokes.markOutdated();
  return strokes.unsaved || viewer.isDragging;
}

async function show(entry, cameFrom) {
  const [{ id }, again] = [entry, entry.id === current?.id];
  const wasDrawn = again && current.drawn;
  viewer.clear(); // which ends a stroke that is being drawn
  const left = !again && strokes.unsaved ? `The strokes on ${list.entries.get(current.id)?.name ?? current.id} are kept, but not saved.` : "";
  const changed = again && server.maskOf(entry) !== server.maskOf(current);
  const opened = (current = { id, key: loading.keyOf(entry), state: server.stateOf(entry, again ? current : entry), cameFrom });
  list.select(id);
  strokes.clear();
  hint(changed ? "Its mask has changed on disk, and this is the new one." : left);
  cover("Loading…");
  describe();
  const ahead = list.entries.get(list.open.below[0] ?? list.neighbour(1));
  loading.forgetAllBut([id, ahead?.id]);
  try {
    opened.view = await loading.view(entry);
    if (opened !== current) return;
    describe(); // first, since this changes the room that the planes have
    await draw(opened, entry, wasDrawn);
    if (opened !== current) return;
    describe();
    if (ahead) loading.view(ahead).then((view) => opened === current && loading.volumes(ahead, view)).catch(() => {});
    // A frame comes only once the last one is on the screen, and never in a hidden tab.
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    await sleep(SEEN_MS);
    opened.seenAt = performance.now();
  } catch (error) {
    if (opened === current) cover(error.message);
    Object.assign(opened, { error: error.message, key: undefined }); // so that it is tried again
  }
  if (opened === current) describe();
}

async function draw(opened, entry, again) {
  const { view } = opened;
  if (!view.acceptable) {
    opened.refusal = entry.missing ? "its scan is missing" : entry.size ? "its mask cannot be shown on its scan" : "it has no mask to show";
  }
  if (!view.volumes.mask && view.thumbnail) return cover("Its thumbnail, from when it was last run", server.url("thumbnail", server.about(entry)));
  if (!view.volumes.scan) return cover("There is nothing to show");
  const steps = again || loading.hasScan(entry) ? [loading.volumes] : [loading.firstSlices, loading.volumes];
  for (const [number, step] of steps.entries()) {
    const volumes = await step(entry, view);
    if (opened !== current) return;
    viewer.show(view, volumes, { whole: step === loading.volumes, again: again || number > 0 });
    byId("cover").hidden = true;
  }
  await strokes.begin(opened);
  opened.drawn = true;
}

function cover(text, picture) {
  byId("cover").hidden = false;
  byId("waiting").textContent = text;
  Object.assign(byId("thumbnail"), picture ? { src: picture, hidden: false } : { hidden: true });
  return picture && byId("thumbnail").decode().catch(() => {});
}

async function refresh() {
  const [saves, number] = [saving.count, ++asked];
  const fresh = await server.listing(listed.saves === saves ? listed.tag : undefined);
  warn("listing", "");
  strokes.offline = false;
  if (fresh && saves === saving.count && !(number < listed.number)) { // else it may be older than what is shown
    listed = { tag: fresh.tag, saves, number };
    byId("folder").textContent = fresh.folder;
    byId("notices").replaceChildren(...fresh.notices.map((text) => element("li", {}, text)));
    document.title = `Review ${fresh.folder}`;
    list.set(fresh.cases, fresh.worst_first);
    describeAgreement(fresh, list.entries);
  }
  if (!list.entries.has(list.selected) && list.firstOpen === undefined) cover("No case is open");
  open(list.entries.has(list.selected) ? list.selected : list.firstOpen);
  if (list.entries.has(current?.id)) strokes.follow(list.entries.get(current.id));
  describe();
  return fresh?.checking;
}

async function poll() {
  const trouble = (cause) => warn("listing", cause);
  const more = await server.patiently(refresh(), trouble).catch((error) => {
    strokes.offline = true;
    trouble(error.message);
  });
  setTimeout(poll, more ? 100 : POLL_MS);
}

const ACTIONS = {
  accept: (event) => verdicts.ask("accepted", event),
  reject: (event) => verdicts.ask("rejected", event),
  undo: (event) => verdicts.ask("", event),
  "take-back": verdicts.takeBack,
  next: () => verdicts.step(1),
  previous: () => verdicts.step(-1),
  "show-help": () => byId("help").showModal(),
  "show-agreement": () => byId("agreement").showModal(),
};
for (const [id, action] of Object.entries(ACTIONS)) byId(id).onclick = action;
byId("models").onclick = (event) => open(event.target.closest("button")?.value);
byId("others").onclick = (event) => event.target.matches("button") && verdicts.settle(event.target.value, event);
byId("pairs").onclick = ({ target }) => {
  if (!target.matches("button")) return;
  byId("agreement").close();
  open(target.value);
};
byId("note").onfocus = () => hint("Enter saves the note, and Esc leaves it.");
byId("note").addEventListener("blur", () => hint(current?.gotVerdict ? (verdicts.ending() ?? "Press → to go on.") : ""));
listen({
  onWord: verdicts.retract,
  verdicts: { a: ACTIONS.accept, r: ACTIONS.reject, u: ACTIONS.undo },
  repeating: {
    arrowright: ACTIONS.next,
    arrowleft: ACTIONS.previous,
    j: ACTIONS.next,
    k: ACTIONS.previous,
    arrowup: () => viewer.scroll(1),
    arrowdown: () => viewer.scroll(-1),
    "+": () => viewer.zoom(1),
    "=": () => viewer.zoom(1),
    "-": () => viewer.zoom(-1),
    "]": () => tools.resizeBrush(1),
    "[": () => tools.resizeBrush(-1),
  },
  others: {
    z: verdicts.takeBack,
    n: verdicts.writeNote,
    m: () => byId("mask").click(),
    e: () => byId("reference").click(),
    "/": () => byId("search").focus(),
    "?": ACTIONS["show-help"],
    escape: () => tools.choose("move"),
    0: () => viewer.zoom(0),
    ...Object.fromEntries(WINDOWS.map((_, index) => [index + 1, () => viewer.look.choosePreset(index)])),
  },
  viewing: {
    v: () => tools.choose("move"),
    b: () => tools.choose("brush"),
    x: () => tools.choose("eraser"),
    o: () => tools.choose("outline"),
    p: () => viewer.pickLabel(),
    f: () => viewer.enlarge(),
    c: () => byId("crosshair").click(),
    d: () => byId("differences").click(),
    l() {
      byId("label-search").focus();
      byId("label-search").select();
    },
  },
  commands: { s: () => strokes.save(), z: (event) => (event.shiftKey ? tools.redo() : tools.undo()), y: () => tools.redo() },
});
introduce().then(poll, (error) => warn("listing", error.message));
