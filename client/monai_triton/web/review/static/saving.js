// Saves verdicts and notes one at a time, so that they arrive in order.

import { byId, warn } from "./dom.js";
import * as server from "./server.js";

export class Saving {
  count = 0; // of the saves that have ended
  #queue = Promise.resolve();
  #list;
  #noted; // the case whose note is in the box
  #oldNote = ""; // as it was when the user began to type
  #noting;

  constructor(list) {
    this.#list = list;
    const note = byId("note");
    note.onblur = () => this.note();
    note.onkeydown = (event) => void (event.key === "Enter" && this.note());
    window.addEventListener("pagehide", () => this.note());
    window.addEventListener("beforeunload", (event) => this.#typed !== undefined && event.preventDefault());
  }

  // Resolves to the case's new state, or to the error, which the user has been told of.
  send({ id, state }, change) {
    const name = this.#list.entries.get(id)?.name ?? id;
    const late = (cause) => warn("saving", `Not saved yet, for ${name}: ${cause}`);
    const sent = async () => {
      try {
        const now = await server.patiently(server.post("verdicts", { case: id, state, ...change }), late);
        this.#list.update(now);
        warn("saving", "");
        return { state: now.state };
      } catch (error) {
        const more = error.code === "conflict" ? ". To replace that, give your verdict again" : "";
        warn("saving", `Not saved, for ${name}: ${error.message}${more}`);
        return { error };
      } finally {
        this.count += 1;
      }
    };
    return (this.#queue = this.#queue.then(sent));
  }

  get #typed() {
    const text = byId("note").value.trim();
    return text === this.#oldNote.trim() ? undefined : text;
  }

  // Saves the note. Returns true if it is unchanged, or else a promise of whether it was saved.
  note() {
    const [id, text] = [this.#noted, this.#typed];
    if (text === undefined || id === undefined) return true;
    return (this.#noting ??= this.send({ id, state: "" }, { note: text, old_note: this.#oldNote }).then(({ error }) => {
      this.#noting = undefined;
      if (error || id !== this.#noted) return !error;
      this.#oldNote = text;
      this.showNote(this.#list.entries.get(id));
      return this.note();
    }));
  }

  // Puts a case's note into the box, unless the user is typing a note on that same case.
  showNote(entry) {
    const note = byId("note");
    if (entry?.id === this.#noted && (this.#typed !== undefined || entry?.note === this.#oldNote)) return;
    if (this.#typed !== undefined) warn("note", `The case was renamed or removed, so this note was not saved: ${this.#typed}`);
    const another = entry?.id !== this.#noted;
    [this.#noted, this.#oldNote] = [entry?.id, entry?.note ?? ""];
    Object.assign(note, { value: this.#oldNote, disabled: !entry, placeholder: entry ? `Note on ${entry.name} (N)` : "" });
    if (another) note.blur();
  }
}
