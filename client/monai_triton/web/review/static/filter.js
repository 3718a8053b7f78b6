// The list's filter, which takes words, and conditions such as `site: New York`, `age=4` or `dice<0.5`.

const asNumber = (text) => (/^[-+]?(\d*[.,])?\d+$/.test(text) ? Number(text.replace(",", ".")) : NaN);
const plain = (text) => String(text ?? "").trim().toLowerCase().replace(/\s+/g, " ");
const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
const longestFirst = (texts) => [...new Set(texts)].filter(Boolean).sort((a, b) => b.length - a.length);

const equals = (cell, value) => cell === value || asNumber(cell) === asNumber(value);
const SIGNS = {
  "!=": (cell, value) => !equals(cell, value),
  "<=": (cell, value) => asNumber(cell) <= asNumber(value),
  ">=": (cell, value) => asNumber(cell) >= asNumber(value),
  "<": (cell, value) => asNumber(cell) < asNumber(value),
  ">": (cell, value) => asNumber(cell) > asNumber(value),
  "==": equals,
  "=": equals,
  ":": equals,
};

export const isOpen = (entry) => !entry.verdict || entry.stale;
// A correction alone ends no dispute: the new mask still needs a verdict or a settlement.
export const isDisputed = (entry) => entry.outcome.startsWith("disputed");

// The choices of the Show menu that list this case. Both this reader's verdict and the case's `outcome` count,
// so that one who has judged nothing yet finds the masks that the others have rejected.
export function kindsOf(entry) {
  const verdict = entry.stale ? "stale" : entry.verdict;
  const kinds = entry.kinds.filter((kind) => !["rejected", "disputed"].includes(kind)); // the verdicts may be newer
  const more = [isOpen(entry) && "open", entry.edited && "edited", entry.missing && "missing", isDisputed(entry) && "disputed", entry.drafts.length && "unsaved"];
  return [...kinds, verdict, !entry.outcome.includes("stale") && entry.outcome, ...more].filter(Boolean);
}

function cellsOf({ case: name, model, verdict, note, dice, volume, columns }) {
  const builtIn = Object.entries({ case: name, verdict, note, dice: dice?.toFixed(3), volume: volume?.toFixed(1) });
  return new Map([...builtIn, ...(model ? [["model", model]] : []), ...columns].map((pair) => pair.map(plain)));
}

function textOf(entry) {
  const { name, verdict, note, score, problems, usual, codes, columns } = entry;
  const marks = [...kindsOf(entry).filter((kind) => kind !== "open"), entry.missing && "scan missing"];
  const texts = [name, verdict, note, entry.dice === null && score, ...marks, ...problems, ...usual, ...codes];
  const others = entry.others.flatMap((other) => [other.reader, other.note]);
  return [...texts, ...others, ...columns.flat()].filter(Boolean).map(plain).join("\n");
}

// Returns the entries that fit every part of what was typed.
export function matching(entries, typed) {
  let rest = plain(typed);
  if (!rest) return entries;
  const cases = entries.map((entry) => ({ entry, cells: cellsOf(entry), text: textOf(entry) }));
  const names = longestFirst(cases.flatMap(({ cells }) => [...cells.keys()]));
  const condition = new RegExp(`^(${names.map(escaped).join("|")}) ?(${Object.keys(SIGNS).join("|")}) ?`);
  const take = (pattern) => {
    const found = rest.match(pattern);
    rest = rest.slice(found?.[0].length).replace(/^[,;]? /, "");
    return found;
  };
  const word = () => take(/^"([^"]*)"?|^\S+/);
  let fitting = cases;
  while (rest) {
    const [, name, sign] = take(condition) ?? [];
    if (!rest) break; // its value is yet to be typed
    // A value may have spaces without quotes, if some case has it.
    const cells = name ? longestFirst(cases.map((row) => row.cells.get(name))) : [];
    const known = cells.find((cell) => rest.startsWith(cell) && /^([,;]? |$)/.test(rest.slice(cell.length)));
    const [whole, quoted] = known ? take(new RegExp(`^${escaped(known)}`)) : word();
    const value = quoted ?? whole;
    fitting = fitting.filter((row) => (name ? SIGNS[sign](row.cells.get(name) ?? "", value) : row.text.includes(value)));
  }
  return fitting.map((row) => row.entry);
}
