// A 3 x 3 x 3 convolution by Winograd's F(4, 3) along all three axes.
//
// A tile of 6 x 6 x 6 voxels and the kernel are each sampled at 216 points. Their products there
// give 4 x 4 x 4 results, for an eighth of a direct convolution's multiplications. A box of tiles
// goes through one of the six planes of points at a time, so that it stays in the cache. The
// sampled weights would be eight times the network's size, so they are made as they are needed.
#pragma once
#include "rows.h"

typedef struct {
  Layer layer;
  const Vector *weights;  // [target's block][source's channel][27]
} Winograd;

// The points are 0, A, -A, B, -B and infinity. These round far less than the usual 1 and 2.
#define A 0.625f
#define B 1.5f
enum { CHUNK = 32 };  // the source's channels whose weights are sampled together
enum { WEIGHTS_STEP = CHUNK * PANEL + 1 };  // odd steps keep the points in different cache sets

INLINE void sample_input(const Vector *x, long from, Vector *y, long to) {
  Vector x0 = x[0], x1 = x[from], x2 = x[2 * from], x3 = x[3 * from];
  Vector x4 = x[4 * from], x5 = x[5 * from];
  Vector even_a = x4 - B * B * x2, odd_a = x3 - B * B * x1;
  Vector even_b = x4 - A * A * x2, odd_b = x3 - A * A * x1;
  y[0] = x4 + A * A * B * B * x0 - (A * A + B * B) * x2;
  y[to] = even_a + A * odd_a, y[2 * to] = even_a - A * odd_a;
  y[3 * to] = even_b + B * odd_b, y[4 * to] = even_b - B * odd_b;
  y[5 * to] = x5 + A * A * B * B * x1 - (A * A + B * B) * x3;
}

INLINE void sample_kernel(const Vector *x, long from, Vector *y, long to) {
  Vector x0 = x[0], x1 = x[from], x2 = x[2 * from];
  Vector even_a = x0 + A * A * x2, even_b = x0 + B * B * x2;
  y[0] = x0, y[5 * to] = x2;
  y[to] = even_a + A * x1, y[2 * to] = even_a - A * x1;
  y[3 * to] = even_b + B * x1, y[4 * to] = even_b - B * x1;
}

INLINE void interpolate(const Vector *x, long from, Vector *y, long to) {
  const float at_0 = 1.0 / (A * A * B * B), at_a = 0.5 / (A * A * (A * A - B * B));
  const float at_b = 0.5 / (B * B * (B * B - A * A));
  Vector even_a = x[from] + x[2 * from], odd_a = x[from] - x[2 * from];
  Vector even_b = x[3 * from] + x[4 * from], odd_b = x[3 * from] - x[4 * from];
  Vector first = x[0], last = x[5 * from];
  y[0] = at_0 * first + at_a * even_a + at_b * even_b;
  y[to] = at_a * A * odd_a + at_b * B * odd_b;
  y[2 * to] = at_a * A * A * even_a + at_b * B * B * even_b;
  y[3 * to] = last + at_a * A * A * A * odd_a + at_b * B * B * B * odd_b;
}

// The sizes of a thread's scratch, in vectors.
typedef struct {
  long tiles[3], tile_count;  // of a box; the count is rounded up to whole ROWS
  long width, plane;          // of the box with its rim
  long point;                 // from one point's tiles to the next's
  long results;               // from one plane of points' results to the next's
} Sizes;

static Sizes sizes_of(const long box[3]) {
  Sizes sizes = {.tiles = {box[0] / 4, box[1] / 4, box[2] / 4}, .width = box[2] + 2};
  sizes.tile_count = parts(volume(sizes.tiles), ROWS) * ROWS;
  sizes.plane = sizes.tiles[0] * (box[1] + 2) * sizes.width | 1;
  sizes.point = sizes.tile_count | 1;
  sizes.results = volume(box) / 4 | 1;
  return sizes;
}

// Read a block's box, and sample it along the depth: [6][tile's depth][height][width].
static void read_box(
    const Layer *layer, const Source *source, const Item *item, const Sizes *sizes, Vector *row) {
  const long *size = layer->source_size, w = item->origin[2] - 1;
  const long width = sizes->width, plane = sizes->plane;
  for (long d = item->origin[0] - 1, tile = 0; tile < sizes->tiles[0]; tile++, d += 4)
    for (long h = item->origin[1] - 1; h <= item->origin[1] + layer->box[1]; h++, row += width) {
      for (int k = 0; k < 6; k++) {
        prefetch_row(source, size, d + k, h + 1, w, width);
        read_row(source, size, d + k, h, w, width, row + k * plane);
      }
      for (long i = 0; i < width; i++) sample_input(row + i, plane, row + i, plane);
    }
}

// Sample one of those planes along the other two axes: [36][tile].
static void sample_tiles(const Vector *plane, const Sizes *sizes, Vector *restrict sampled) {
  const long *tiles = sizes->tiles, width = sizes->width, point = sizes->point;
  for (long d = 0; d < tiles[0]; d++, plane += 2 * width)
    for (long h = 0; h < tiles[1]; h++, plane += 4 * width)
      for (long w = 0; w < tiles[2]; w++, sampled++) {
        Vector tile[36];
        UNROLLED for (int k = 0; k < 6; k++) sample_input(plane + 4 * w + k, width, tile + k, 6);
        UNROLLED for (int k = 0; k < 6; k++)
          sample_input(tile + 6 * k, 1, sampled + 6 * k * point, point);
      }
  for (long spare = 0; spare < sizes->tile_count - volume(tiles); spare++)
    for (int k = 0; k < 36; k++) sampled[k * point + spare] = 0.f;
}

// Sample some channels' kernels in one plane of points: [36][channel][PANEL].
static void sample_weights(const Vector *weights, long count, int depth, Vector *restrict sampled) {
  static const float powers[6][3] = {
      {1, 0, 0}, {1, A, A * A}, {1, -A, A * A}, {1, B, B * B}, {1, -B, B * B}, {0, 0, 1}};
  const float p0 = powers[depth][0], p1 = powers[depth][1], p2 = powers[depth][2];
  for (long c = 0; c < count; c++, weights += 27, sampled += PANEL) {
    Vector plane[9], rows[18];
    UNROLLED for (int k = 0; k < 9; k++)
      plane[k] = p0 * weights[k] + p1 * weights[9 + k] + p2 * weights[18 + k];
    UNROLLED for (int k = 0; k < 3; k++) sample_kernel(plane + k, 3, rows + k, 3);
    UNROLLED for (int k = 0; k < 6; k++)
      sample_kernel(rows + 3 * k, 1, sampled + 6 * k * WEIGHTS_STEP, WEIGHTS_STEP);
  }
}

// Multiply the tiles of some sources by their weights, point by point: [panel][36][tile].
INLINE void multiply_tiles(
    int panel, int adding, const Source *sources, long count, const Vector *tiles,
    const Vector *weights, const Sizes *sizes, Vector *restrict products) {
  const long point = sizes->point, block = 36 * point;
  for (int k = 0; k < 36; k++, tiles += point, products += point, weights += WEIGHTS_STEP)
    for (long tile = 0; tile < sizes->tile_count; tile += ROWS) {
      Vector sums[ROWS][PANEL];
      UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int p = 0; p < panel; p++)
        sums[r][p] = adding ? products[p * block + tile + r] : (Vector)0.f;
      const Vector *weight = weights;
      for (long s = 0; s < count; s++) {
        const float *values = (const float *)(tiles + s * block + tile);
        ROLLED for (long c = 0; c < sources[s].channels; c++, weight += PANEL)
          UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int p = 0; p < panel; p++)
            sums[r][p] += values[r * LANES + c] * weight[p];
      }
      UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int p = 0; p < panel; p++)
        products[p * block + tile + r] = sums[r][p];
    }
}

// Undo `sample_tiles` for one block: [tile's depth][height][width].
static void interpolate_tiles(const Vector *products, const Sizes *sizes, Vector *restrict plane) {
  const long *tiles = sizes->tiles, width = 4 * tiles[2], point = sizes->point;
  for (long row = 0; row < tiles[0] * tiles[1]; row++, plane += 4 * width)
    for (long w = 0; w < tiles[2]; w++, products++) {
      Vector tile[24];
      UNROLLED for (int k = 0; k < 6; k++) interpolate(products + k * point, 6 * point, tile + k, 6);
      UNROLLED for (int k = 0; k < 4; k++) interpolate(tile + 6 * k, 1, plane + k * width + 4 * w, 1);
    }
}

// Undo `read_box` for one block, and write the box.
static void write_box(
    const Layer *layer, const Item *item, long block, const Sizes *sizes, Vector *row) {
  const long width = layer->box[2], plane = sizes->results;
  for (long tile = 0; tile < sizes->tiles[0]; tile++)
    for (long h = 0; h < layer->box[1]; h++, row += width) {
      for (long i = 0; i < width; i++) interpolate(row + i, plane, row + i, plane);
      for (int k = 0; k < 4; k++) write_row(layer, item, block, 4 * tile + k, h, row + k * plane);
    }
}

// Sum the products of all the sources, in one plane of points, for `panel` blocks of the target.
static void multiply_plane(
    const Winograd *job, int depth, long block, int panel, const Vector *tiles, const Sizes *sizes,
    Vector *weights, Vector *products) {
  const Source *sources = job->layer.sources;
  long source_count = job->layer.source_count, channels = 0;
  for (long s = 0; s < source_count; s++) channels += sources[s].channels;
  for (long first = 0, done = 0; first < source_count; first += CHUNK / LANES) {
    long count = least(CHUNK / LANES, source_count - first), own = 0;
    for (long s = first; s < first + count; s++) own += sources[s].channels;
    for (int p = 0; p < panel; p++)
      sample_weights(job->weights + ((block + p) * channels + done) * 27, own, depth, weights + p);
    const Vector *from = tiles + first * 36 * sizes->point;
    if (panel == PANEL) {
      multiply_tiles(PANEL, first > 0, sources + first, count, from, weights, sizes, products);
    } else {
      multiply_tiles(1, first > 0, sources + first, count, from, weights, sizes, products);
    }
    done += own;
  }
}

EXPORT long winograd_scratch(const Winograd *job) {
  const Layer *layer = &job->layer;
  Sizes sizes = sizes_of(layer->box);
  return layer->source_count * (6 * sizes.plane + 36 * sizes.point) + 36 * WEIGHTS_STEP +
         PANEL * 36 * sizes.point + layer->blocks_each * 6 * sizes.results;
}

EXPORT void winograd(Winograd *job) {
  Layer *layer = &job->layer;
  const Sizes sizes = sizes_of(layer->box);
  const long count = layer->source_count, points = 36 * sizes.point;
  Vector *boxes = own_scratch(layer), *tiles = boxes + count * 6 * sizes.plane;
  Vector *weights = tiles + count * points, *products = weights + 36 * WEIGHTS_STEP;
  Vector *results = products + PANEL * points;
  for (Item item; take(layer, &item);) {
    const long first = item.first_block, stop = item.stop_block;
    for (long s = 0; s < count; s++)
      read_box(layer, layer->sources + s, &item, &sizes, boxes + s * 6 * sizes.plane);
    for (int depth = 0; depth < 6; depth++) {
      for (long s = 0; s < count; s++)
        sample_tiles(boxes + (s * 6 + depth) * sizes.plane, &sizes, tiles + s * points);
      for (long block = first; block < stop; block += PANEL) {
        int panel = least(PANEL, stop - block);
        multiply_plane(job, depth, block, panel, tiles, &sizes, weights, products);
        for (int p = 0; p < panel; p++) {
          Vector *plane = results + ((block + p - first) * 6 + depth) * sizes.results;
          interpolate_tiles(products + p * points, &sizes, plane);
        }
      }
    }
    for (long block = first; block < stop; block++)
      write_box(layer, &item, block, &sizes, results + (block - first) * 6 * sizes.results);
  }
}
