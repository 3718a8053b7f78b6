// Colours a plane's pixels. Only one slice is ever read, so this is quick without a graphics card.

const DASH_PX = 4;

// A pixel shows the voxel whose index is `columns[x] + rows[y]`. They are negative outside the scan.
// A layer has `numberAt(index)`, which is 0 for nothing, and `colours` by that number. Without them it is dashed.
export function paint({ data, width, height }, columns, rows, { colours: [red, green, blue], low, high }, layers, linePx) {
  const scale = 255 / (high - low);
  const [left, top] = [columns, rows].map((offsets) => offsets.findIndex((offset) => offset >= 0));
  const [right, bottom] = [columns, rows].map((offsets) => offsets.findLastIndex((offset) => offset >= 0));
  data.fill(0);
  if (left < 0 || top < 0) return;
  for (let y = top; y <= bottom; y++) {
    for (let x = left, at = 4 * (x + y * width); x <= right; x++, at += 4) {
      const index = columns[x] + rows[y];
      data[at] = (red[index] - low) * scale;
      data[at + 1] = (green[index] - low) * scale;
      data[at + 2] = (blue[index] - low) * scale;
      data[at + 3] = 255;
    }
  }
  const numbers = new Uint16Array(width * height);
  for (const { numberAt, colours, fill, outline } of layers) {
    for (let y = top; y <= bottom; y++) {
      if (y > top && rows[y] === rows[y - 1]) numbers.copyWithin(y * width, (y - 1) * width, y * width);
      else for (let x = left; x <= right; x++) numbers[x + y * width] = numberAt(columns[x] + rows[y]);
    }
    for (let y = top; y <= bottom; y++) {
      for (let x = left, pixel = x + y * width; x <= right; x++, pixel++) {
        const number = numbers[pixel];
        if (!number) continue;
        const inner =
          numbers[pixel - linePx] === number && numbers[pixel + linePx] === number &&
          numbers[pixel - linePx * width] === number && numbers[pixel + linePx * width] === number;
        const opacity = outline && !inner ? 1 : fill;
        if (!opacity) continue;
        const dash = Math.floor(x / DASH_PX / linePx) + Math.floor(y / DASH_PX / linePx);
        for (let part = 0, at = 4 * pixel; part < 3; part++, at++) {
          data[at] += opacity * ((colours ? colours[number][part] : 255 * (dash % 2)) - data[at]);
        }
      }
    }
  }
}
