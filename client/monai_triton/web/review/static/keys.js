// The keys. A letter gives a verdict only when it is pressed by itself: not held, repeated or typed.

import { byId, hint } from "./dom.js";

const ALONE_MS = 600; // after any other letter
const TYPING_MS = 1500; // after a letter that is no shortcut

// `verdicts`, `repeating` and `others` map keys to actions. An action gets its event, and the event of the
// word's first letter. Only later letters show that a word is being typed; `onWord` then gets that first event.
export function listen({ verdicts, repeating, others, onWord }) {
  let [aloneFrom, typingUntil, wordUntil, first] = [0, 0, 0, undefined];

  document.addEventListener("keydown", (event) => {
    const [key, at, { target }] = [event.key?.toLowerCase() ?? "", event.timeStamp, event];
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (target.matches("textarea, [type=search], select")) {
      // These keys are for the control. If it loses the focus, the keys that follow at once give no verdict.
      aloneFrom = key === "escape" ? 0 : at + ALONE_MS;
      typingUntil = 0;
      if (key === "escape" || (key === "enter" && target !== byId("note"))) {
        event.preventDefault();
        target.blur();
      }
      return;
    }
    const action = verdicts[key] ?? repeating[key] ?? others[key];
    const isLetter = /^\p{L}$/u.test(key);
    if (at >= wordUntil) first = event;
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
  document.addEventListener("change", (event) => byMouse && event.target.matches("select") && event.target.blur());
}
