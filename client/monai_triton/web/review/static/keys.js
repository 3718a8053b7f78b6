// The keys. A letter gives a verdict only when it is pressed by itself: not held, repeated or typed.

import { byId, hint } from "./dom.js";

const ALONE_MS = 600; // after any other letter
const TYPING_MS = 1500; // after a letter that is no shortcut

// `verdicts`, `repeating` and `others` map keys to actions. An action gets its event, and the event of the
// word's first letter. Only later letters show that a word is being typed; `onWord` then gets that first event.
// `viewing` has the letters of the viewer and its tools, and `commands` has those that go with Ctrl.
export function listen({ verdicts, repeating, others, viewing, commands, onWord }) {
  let [aloneFrom, typingUntil, wordUntil, first] = [0, 0, 0, undefined];

  document.addEventListener("keydown", (event) => {
    const [key, at, { target }] = [event.key?.toLowerCase() ?? "", event.timeStamp, event];
    const inControl = target.matches("textarea, [type=search], [type=number], select");
    if (event.isComposing || document.querySelector("dialog[open]")) return;
    // Some keyboards need AltGr or Option for a sign such as a bracket.
    if (event.metaKey || (event.ctrlKey && !event.altKey) || (event.altKey && !/^[[\]]$/.test(key))) {
      if (!commands[key] || event.altKey || (inControl && key !== "s")) return;
      event.preventDefault();
      return commands[key](event);
    }
    if (inControl || (target.matches("[type=range]") && key.startsWith("arrow"))) {
      // These keys are for the control. If it loses the focus, the keys that follow at once give no verdict.
      aloneFrom = key === "escape" ? 0 : at + ALONE_MS;
      typingUntil = 0;
      if (key === "escape" || (key === "enter" && target !== byId("note"))) {
        event.preventDefault();
        target.blur();
      }
      return;
    }
    const isLetter = /^\p{L}$/u.test(key);
    if (at >= wordUntil) first = event;
    // Words such as "above" are made of shortcuts, so these letters are typing if the word began with a verdict.
    const action = verdicts[key] ?? repeating[key] ?? others[key] ?? (verdicts[first.key?.toLowerCase()] ? undefined : viewing[key]);
    wordUntil = key.length === 1 ? at + ALONE_MS : 0;
    if (action || event.repeat && (key === "enter" || key === " ")) event.preventDefault();
    if (isLetter && key !== "n" && (!action || event.shiftKey || at < typingUntil)) {
      typingUntil = at + TYPING_MS;
      hint("That looks like typing, so it does nothing. Press N to write a note.");
      onWord(first);
    } else if (verdicts[key] && !event.repeat && at < aloneFrom) {
      hint(`${key.toUpperCase()} came right after another key, so it does nothing.`);
    } else if (!event.repeat || repeating[key]) action?.(event, first);
    if (isLetter) aloneFrom = at + ALONE_MS;
  });

  // A control that was clicked gives up the focus, or else Space or Enter would press it again.
  let byMouse = false;
  for (const type of ["pointerdown", "keydown"]) document.addEventListener(type, () => (byMouse = type === "pointerdown"));
  document.addEventListener("click", (event) => byMouse && event.target.closest("button")?.blur());
  document.addEventListener("change", (event) => byMouse && event.target.matches("select, [type=range]") && event.target.blur());
}
