// The review: opens a case, and takes the user's verdict on it.

import { byId, element, hint, warn } from "./dom.js";
import { describeCase } from "./header.js";
import { listen } from "./keys.js";
import { CaseList, verdictClass } from "./list.js";
import * as loading from "./loading.js";
import { WINDOWS } from "./look.js";
import { describeAgreement, introduce } from "./readers.js";
import { Saving } from "./saving.js";
import * as server from "./server.js";
import { Strokes } from "./strokes.js";
import { Tools } from "./tools.js";
import { Viewer } from "./viewer.js";

const POLL_MS = 2000;
const SEEN_MS = 600; // a case takes no verdict before it has been on the screen for so long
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

// The open case: {id, key, state, view, drawn, error, refusal, seenAt, cameFrom, gotVerdict}. Its `state` keeps
// the verdict that it was opened with, so that the server refuses to replace one that came since.
let current;
let last; // this page's last verdict: {id, state, verdict, before, event}
let pendingVerdict; // a promise, while a verdict is on its way
let listed = {}; // the last listing: its tag, its number, and how many saves had ended before it
let asked = 0; // how many listings were asked for

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const nameOf = (id) => list.entries.get(id)?.name ?? id;

function describe() {
  if (viewer.isDragging) return; // a new line of text would move the planes under the pointer
  const entry = list.entries.get(current?.id);
  saving.showNote(entry);
  byId("accept").disabled = !entry || !current.seenAt || Boolean(current.refusal);
  byId("accept").title = current?.refusal ?? "";
  byId("reject").disabled = !entry || !current.seenAt;
  document.body.dataset.shown = entry && current.seenAt ? entry.id : "";
  describeLast();
  describeCase(entry, current?.view, entry ? list.modelsOf(entry) : []);
}

function describeLast() {
  const entry = list.entries.get(last?.id);
  byId("last").hidden = !entry;
  if (!entry) return;
  const replaced = !pendingVerdict && server.revisionOf(entry) !== server.revisionOf(last);
  const text = `${entry.name} was ${(replaced ? entry : last).verdict || "cleared"}`;
  Object.assign(byId("said"), { textContent: replaced ? `${text} elsewhere, after your verdict` : text, className: verdictClass(entry) });
  byId("take-back").hidden = replaced;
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
  const left = !again && strokes.unsaved ? `The strokes on ${nameOf(current.id)} are kept, but not saved.` : "";
  const changed = again && server.maskOf(entry) !== server.maskOf(current);
  const opened = (current = { id, key: loading.keyOf(entry), state: server.stateOf(entry, again ? current : entry), cameFrom });
  list.select(id);
  viewer.clear();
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

// Returns why a verdict is refused, if it is. `at` is when the key went down, which may be long before a busy page gets to it.
function whyNot(verdict, at) {
  if (!list.entries.has(current?.id)) return "No case is open.";
  const name = nameOf(current.id);
  if (pendingVerdict) return "The last verdict is still being saved, so this one was not taken.";
  if (current.error) return `${name} could not be loaded, so it takes no verdict.`;
  if (verdict === "accepted" && current.refusal) return `${name} cannot be accepted: ${current.refusal}. R rejects it, and → skips it.`;
  if (verdict && (strokes.unsaved || viewer.isDragging)) return "A verdict is of the saved mask, so save or discard your strokes first.";
  if ((!byId("cover").hidden || !current.drawn) && !current.seenAt) return `${name} is still loading, so it got no verdict.`;
  if (!(at >= current.seenAt)) return `${name} had only just appeared, so it got no verdict.`;
}

function ask(verdict, event) {
  if (event.detail > 1) return; // the second half of a double click
  const refusal = whyNot(verdict, event.timeStamp);
  hint(refusal ?? "");
  if (!refusal) pendingVerdict = giveVerdict(current, verdict, event).finally(() => (pendingVerdict = undefined));
}

async function giveVerdict(opened, verdict, event) {
  const entry = list.entries.get(opened.id);
  const before = entry.stale ? "" : entry.verdict; // undoing must not renew a stale one
  if (!(await store(opened, verdict))) return;
  if (verdict !== before || entry.stale) last = { id: opened.id, state: opened.state, verdict, before, event };
  opened.gotVerdict = Boolean(verdict);
  describe();
  // A case whose note has been begun stays, and so does a rejected one, so that its reason can follow.
  if (opened !== current || document.activeElement === byId("note")) return;
  if (!verdict) hint(before || entry.stale ? "" : `${entry.name} has no verdict to clear.`);
  else if (verdict === "rejected") hint(ending() ?? "Press N to give a reason, or → to go on.");
  else goOn(Boolean(before));
}

// Saves a verdict, and resolves to whether it is on disk. The list is then up to date, unless it is slow to come.
async function store(opened, verdict) {
  const { state, error } = (await saving.note()) ? await saving.send(opened, { verdict }) : {};
  if (state) opened.state = server.stateOf(opened, { state });
  const refreshed = (state || error?.code) && refresh().catch(() => {});
  if (error?.code === "conflict") {
    await refreshed; // the user now sees the other verdict, and may replace it
    opened.state = server.stateOf(opened, list.entries.get(opened.id) ?? opened);
    if (opened.seenAt) opened.seenAt = performance.now() + SEEN_MS;
  } else await Promise.race([refreshed, sleep(1000)]);
  return Boolean(state);
}

// Gives the case's verdict where its readers differ. This reader's own verdict stays as it is.
async function settle(verdict, event) {
  const refusal = whyNot(verdict, event.timeStamp);
  hint(refusal ?? "");
  if (refusal || event.detail > 1) return;
  const state = `${server.maskOf(current)}.${list.entries.get(current.id).all_verdicts}`;
  await saving.send({ id: current.id, state }, { verdict, settles: true });
  await refresh().catch(() => {});
}

// Undoes the last verdict, which may be one that is still being saved.
async function takeBack(event) {
  if (event.detail > 1) return;
  const [earlier, meant] = [last, pendingVerdict];
  await meant;
  if (pendingVerdict || !last || (meant && last === earlier)) return hint("There is nothing to undo.");
  const undone = { ...last };
  if (!(await (pendingVerdict = store(undone, undone.before).finally(() => (pendingVerdict = undefined))))) return;
  last = undefined;
  await open(undone.id);
  if (current.id === undone.id) Object.assign(current, { state: server.stateOf(current, undone), gotVerdict: false });
  describe();
  hint(`Undone: ${nameOf(undone.id)} ${undone.before ? `is ${undone.before} again` : "has no verdict"}.`);
}

// Takes back the verdict of a key that began a word. With `before`, only if it replaced that verdict.
async function retract(event, before) {
  await pendingVerdict;
  if (last?.event === event && !pendingVerdict && (!before || last.before === before)) takeBack(event);
}

// The hint to show if no case below the open case needs a verdict.
function ending() {
  const [{ above, below }, left, all] = [list.open, list.left, list.entries.size];
  if (below.length) return undefined;
  if (above.length) return `That was the last case. Still to review above it: ${above.length}. Press → to go there.`;
  return left ? `That was the last case shown. Still to review outside this filter: ${left}.` : `Done: that was the last case, and all ${all} are reviewed.`;
}

// After a verdict, opens the next case that needs one, or the next row if the user goes over them again.
function goOn(again) {
  const next = list.open.below[0] ?? (again ? list.neighbour(1) : undefined);
  if (next === undefined) hint(ending());
  else open(next, current.id);
}

// Opens a neighbour. After a verdict, going forward skips to a case that needs a verdict.
function step(by) {
  const { above, below } = by > 0 && current?.gotVerdict ? list.open : {};
  const next = below?.[0] ?? above?.[0] ?? list.neighbour(by);
  if (next !== undefined) open(next);
  else hint(current?.gotVerdict && by > 0 ? ending() : `This is the ${by > 0 ? "last" : "first"} case of the list.`);
}

function writeNote(event, first) {
  retract(first, "rejected"); // a reason such as "undersegmented" or "anterior", typed without N
  // Until the case that a verdict led to has been seen, a note is about the case that got the verdict.
  if (current?.cameFrom !== undefined && !(event.timeStamp >= current.seenAt)) open(current.cameFrom);
  byId("note").focus();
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
  accept: (event) => ask("accepted", event),
  reject: (event) => ask("rejected", event),
  undo: (event) => ask("", event),
  "take-back": takeBack,
  next: () => step(1),
  previous: () => step(-1),
  "show-help": () => byId("help").showModal(),
  "show-agreement": () => byId("agreement").showModal(),
};
for (const [id, action] of Object.entries(ACTIONS)) byId(id).onclick = action;
byId("models").onclick = (event) => open(event.target.closest("button")?.value);
byId("others").onclick = (event) => event.target.matches("button") && settle(event.target.value, event);
byId("pairs").onclick = ({ target }) => {
  if (!target.matches("button")) return;
  byId("agreement").close();
  open(target.value);
};
byId("note").onfocus = () => hint("Enter saves the note, and Esc leaves it.");
byId("note").addEventListener("blur", () => hint(current?.gotVerdict ? (ending() ?? "Press → to go on.") : ""));
listen({
  onWord: retract,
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
    z: takeBack,
    n: writeNote,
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
    l: () => byId("label-search").focus(),
  },
  commands: { s: () => strokes.save(), z: (event) => (event.shiftKey ? tools.redo() : tools.undo()), y: () => tools.redo() },
});
introduce().then(poll, (error) => warn("listing", error.message));
