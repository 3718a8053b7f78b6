// A mask that can be edited: its voxels, each label's count, and the steps to undo and redo.
// Changes are listed as runs, which are flat triples of a first index, a length and a value.

function extend(runs, index, value) {
  const end = runs.length;
  if (end && runs[end - 1] === value && runs[end - 3] + runs[end - 2] === index) runs[end - 2] += 1;
  else runs.push(index, 1, value);
}

export class Mask {
  #saved; // the voxels on disk, which are never changed
  #touched = [Infinity, 0]; // no voxel outside this range of indices differs from them
  #step = []; // the runs that undo the step in progress
  done = [];
  undone = [];

  // The channels follow one another in `voxels`, and each has `length` of them.
  constructor(voxels, length, labels) {
    Object.assign(this, { voxels, length, labels });
    this.#saved = voxels;
    this.counts = labels.map((label) => label.voxels);
    this.savedCounts = [...this.counts];
    // By channel and value, the label's number counted from 1.
    this.numbers = Array.from({ length: voxels.length / length }, () => new Uint16Array(2 ** 16));
    labels.forEach(({ channel, value }, n) => (this.numbers[channel][value] = n + 1));
  }

  channel(number) {
    return this.voxels.subarray(number * this.length, (number + 1) * this.length);
  }

  labelsAt(index) {
    return this.numbers.map((numbers, channel) => this.labels[numbers[this.voxels[index + channel * this.length]] - 1]).filter(Boolean);
  }

  set(index, value) {
    const old = this.voxels[index];
    if (old === value) return;
    if (this.voxels === this.#saved) this.voxels = this.#saved.slice();
    const numbers = this.numbers[Math.floor(index / this.length)];
    if (old) this.counts[numbers[old] - 1] -= 1;
    if (value) this.counts[numbers[value] - 1] += 1;
    this.voxels[index] = value;
    extend(this.#step, index, old);
    if (index < this.#touched[0]) this.#touched[0] = index;
    if (index >= this.#touched[1]) this.#touched[1] = index + 1;
  }

  // The last run goes first, since a step may have changed a voxel twice.
  apply(runs) {
    for (let n = runs.length - 3; n >= 0; n -= 3) {
      for (let index = runs[n]; index < runs[n] + runs[n + 1]; index++) this.set(index, runs[n + 2]);
    }
  }

  // Whether these runs would change any voxel.
  differsFrom(runs) {
    for (let n = 0; n < runs.length; n += 3) {
      if (this.voxels.subarray(runs[n], runs[n] + runs[n + 1]).some((value) => value !== runs[n + 2])) return true;
    }
    return false;
  }

  // Whether these runs have only values of this mask's labels.
  fits(runs) {
    return runs.every((value, n) => n % 3 < 2 || !value || this.numbers[Math.floor(runs[n - 2] / this.length)]?.[value]);
  }

  become(voxels) {
    for (let index = 0; index < voxels.length; index++) if (voxels[index] !== this.voxels[index]) this.set(index, voxels[index]);
  }

  // Makes one step of all that was set since the last, and returns whether that changed anything.
  endStep() {
    if (!this.#step.length) return false;
    this.done.push({ runs: this.#step });
    [this.#step, this.undone] = [[], []];
    return true;
  }

  undo() {
    this.#move(this.done, this.undone);
  }

  redo() {
    this.#move(this.undone, this.done);
  }

  #move(from, to) {
    if (!from.length) return;
    const step = from.pop();
    this.apply(step.runs);
    [step.runs, this.#step] = [this.#step, []];
    to.push(step);
  }

  // The runs that make this mask of the one on disk.
  unsaved() {
    const [runs, now, saved] = [[], this.voxels, this.#saved];
    for (let [index, end] = this.#touched; index < end; index++) if (now[index] !== saved[index]) extend(runs, index, now[index]);
    return runs;
  }

  discard() {
    this.become(this.#saved);
  }

  markSaved() {
    [this.#saved, this.#touched, this.savedCounts] = [this.voxels, [Infinity, 0], [...this.counts]];
  }
}
