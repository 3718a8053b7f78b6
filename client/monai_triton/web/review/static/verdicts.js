// The user's verdicts on the open case: giving one, undoing it, and going on to the next case.

import { byId, hint } from "./dom.js";
import { verdictClass } from "./list.js";
import * as server from "./server.js";

export const SEEN_MS = 600; // a case takes no verdict before it has been on the screen for so long
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// `page` has the `current` case, and the functions `open`, `refresh`, `describe` and `hasStrokes`.
export function verdictsOf(list, saving, page) {
  let last; // this page's last verdict: {id, state, verdict, before, event}
  let pendingVerdict; // a promise, while a verdict is on its way
  const nameOf = (id) => list.entries.get(id)?.name ?? id;

  function describe() {
    const entry = list.entries.get(last?.id);
    byId("last").hidden = !entry;
    if (!entry) return;
    const replaced = !pendingVerdict && server.revisionOf(entry) !== server.revisionOf(last);
    const text = `${entry.name} was ${(replaced ? entry : last).verdict || "cleared"}`;
    Object.assign(byId("said"), { textContent: replaced ? `${text} elsewhere, after your verdict` : text, className: verdictClass(entry) });
    byId("take-back").hidden = replaced;
  }

  // Returns why a verdict is refused, if it is. `at` is when the key went down, which may be long before a busy page gets to it.
  function whyNot(verdict, at) {
    if (!list.entries.has(page.current?.id)) return "No case is open.";
    const name = nameOf(page.current.id);
    if (pendingVerdict) return "The last verdict is still being saved, so this one was not taken.";
    if (page.current.error) return `${name} could not be loaded, so it takes no verdict.`;
    if (verdict === "accepted" && page.current.refusal) return `${name} cannot be accepted: ${page.current.refusal}. R rejects it, and → skips it.`;
    if (verdict && page.hasStrokes()) return "A verdict is of the saved mask, so save or discard your strokes first.";
    if ((!byId("cover").hidden || !page.current.drawn) && !page.current.seenAt) return `${name} is still loading, so it got no verdict.`;
    if (!(at >= page.current.seenAt)) return `${name} had only just appeared, so it got no verdict.`;
  }

  function ask(verdict, event) {
    if (event.detail > 1) return; // the second half of a double click
    const refusal = whyNot(verdict, event.timeStamp);
    hint(refusal ?? "");
    if (!refusal) pendingVerdict = giveVerdict(page.current, verdict, event).finally(() => (pendingVerdict = undefined));
  }

  async function giveVerdict(opened, verdict, event) {
    const entry = list.entries.get(opened.id);
    const before = entry.stale ? "" : entry.verdict; // undoing must not renew a stale one
    if (!(await store(opened, verdict))) return;
    if (verdict !== before || entry.stale) last = { id: opened.id, state: opened.state, verdict, before, event };
    opened.gotVerdict = Boolean(verdict);
    page.describe();
    // A case whose note has been begun stays, and so does a rejected one, so that its reason can follow.
    if (opened !== page.current || document.activeElement === byId("note")) return;
    if (!verdict) hint(before || entry.stale ? "" : `${entry.name} has no verdict to clear.`);
    else if (verdict === "rejected") hint(ending() ?? "Press N to give a reason, or → to go on.");
    else goOn(Boolean(before));
  }

  // Saves a verdict, and resolves to whether it is on disk. The list is then up to date, unless it is slow to come.
  async function store(opened, verdict) {
    const { state, error } = (await saving.note()) ? await saving.send(opened, { verdict }) : {};
    if (state) opened.state = server.stateOf(opened, { state });
    const refreshed = (state || error?.code) && page.refresh().catch(() => {});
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
    const state = `${server.maskOf(page.current)}.${list.entries.get(page.current.id).all_verdicts}`;
    await saving.send({ id: page.current.id, state }, { verdict, settles: true });
    await page.refresh().catch(() => {});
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
    await page.open(undone.id);
    if (page.current.id === undone.id) Object.assign(page.current, { state: server.stateOf(page.current, undone), gotVerdict: false });
    page.describe();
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
    else page.open(next, page.current.id);
  }

  // Opens a neighbour. After a verdict, going forward skips to a case that needs a verdict.
  function step(by) {
    const { above, below } = by > 0 && page.current?.gotVerdict ? list.open : {};
    const next = below?.[0] ?? above?.[0] ?? list.neighbour(by);
    if (next !== undefined) page.open(next);
    else hint(page.current?.gotVerdict && by > 0 ? ending() : `This is the ${by > 0 ? "last" : "first"} case of the list.`);
  }

  function writeNote(event, first) {
    retract(first, "rejected"); // a reason such as "undersegmented" or "anterior", typed without N
    // Until the case that a verdict led to has been seen, a note is about the case that got the verdict.
    if (page.current?.cameFrom !== undefined && !(event.timeStamp >= page.current.seenAt)) page.open(page.current.cameFrom);
    byId("note").focus();
  }

  return { describe, ask, settle, takeBack, retract, ending, step, writeNote };
}
