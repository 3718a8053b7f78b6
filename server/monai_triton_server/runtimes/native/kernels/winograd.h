// A 3 x 3 x 3 convolution by Winograd's schemes along all three axes.
//
// A box of tiles goes through one plane of points at a time, so that it stays in the cache. The
// sampled weights would be eight times the network's size, so they are made as they are needed.
#pragma once
#include "schemes.h"

typedef struct {
  Layer layer;
  long deep, wide;        // the schemes along the depth, and along the other two axes
  const Vector *weights;  // [target's block][source's channel][27]
} Winograd;

enum { CHUNK = 32 };  // the source's channels whose weights are sampled together
enum { WEIGHTS_STEP = CHUNK * PANEL + 1 };  // odd steps keep the points in different cache sets

// Call function(scheme, ...) with a constant, so that each scheme gets code of its own.
#define BY_WIDE_SCHEME(scheme, function, ...)           \
  (scheme == FOUR      ? function(FOUR, __VA_ARGS__)    \
   : scheme == HALVING ? function(HALVING, __VA_ARGS__) \
                       : function(DOUBLING, __VA_ARGS__))
#define BY_DEEP_SCHEME(scheme, function, ...)    \
  (scheme == FLAT  ? function(FLAT, __VA_ARGS__) \
   : scheme == SIX ? function(SIX, __VA_ARGS__)  \
                   : BY_WIDE_SCHEME(scheme, function, __VA_ARGS__))

// The sizes of a thread's scratch, in vectors.
typedef struct {
  long tiles[3], tile_count;  // of a box; the count is rounded up to whole ROWS
  long depths, points;        // the planes of points, and the points in each
  long height, width, plane;  // of the box that is read
  long point;                 // from one point's tiles to the next's
  long results;               // from one plane of points' results to the next's
} Sizes;

static Sizes sizes_of(const Winograd *job) {
  const Scheme deep = SCHEMES[job->deep], wide = SCHEMES[job->wide];
  const long *box = job->layer.box;
  Sizes sizes = {.tiles = {box[0] / deep.results, box[1] / wide.results, box[2] / wide.results}};
  sizes.tile_count = parts(volume(sizes.tiles), ROWS) * ROWS;
  sizes.depths = deep.points, sizes.points = wide.points * wide.points;
  sizes.height = (sizes.tiles[1] - 1) * wide.step + wide.inputs;
  sizes.width = (sizes.tiles[2] - 1) * wide.step + wide.inputs;
  sizes.plane = sizes.tiles[0] * sizes.height * sizes.width | 1;
  sizes.point = sizes.tile_count | 1;
  sizes.results = sizes.tiles[0] * box[1] * box[2] | 1;
  return sizes;
}

// Read a block's box, and sample it along the depth: [point][tile's depth][height][width].
INLINE void read_box(
    int scheme, const Winograd *job, long block, const Item *item, const Sizes *sizes,
    Vector *row) {
  const Source *source = job->layer.sources + block;
  const Scheme deep = SCHEMES[scheme], wide = SCHEMES[job->wide];
  const long *size = job->layer.source_size, width = sizes->width, plane = sizes->plane;
  const long top = item->origin[1] / wide.results * wide.step - wide.padding;
  const long w = item->origin[2] / wide.results * wide.step - wide.padding;
  const Pointwise pointwise = *source->pointwise;
  const int mish = source->mish;
  long d = item->origin[0] / deep.results * deep.step - deep.padding;
  for (long tile = 0; tile < sizes->tiles[0]; tile++, d += deep.step)
    for (long h = top; h < top + sizes->height; h++, row += width) {
      const Vector *rows[MOST_POINTS];
      int inside[MOST_POINTS];
      UNROLLED for (int k = 0; k < deep.inputs; k++) {
        long start = row_start(size, d + k, h);
        inside[k] = start >= 0, rows[k] = source->data + most(start, 0) + w;
      }
      for (long i = 0; i < width; i++) {
        Vector line[MOST_POINTS] = {0};
        if (w + i >= 0 && w + i < size[2]) {
          UNROLLED for (int k = 0; k < deep.inputs; k++) {
            __builtin_prefetch(rows[k] + i + size[2], 0, 2);
            if (inside[k]) line[k] = apply(rows[k][i], pointwise, mish);
          }
        }
        sample_input(scheme, line, 1, row + i, plane);
      }
    }
}

// Sample one of those planes along the other two axes: [point][tile].
INLINE void sample_tiles(
    int scheme, const Vector *plane, const Sizes *sizes, Vector *restrict sampled) {
  const long *tiles = sizes->tiles, width = sizes->width, point = sizes->point;
  const long inputs = SCHEMES[scheme].inputs, step = SCHEMES[scheme].step,
             n = SCHEMES[scheme].points;
  for (long d = 0; d < tiles[0]; d++, plane += sizes->height * width)
    for (long h = 0; h < tiles[1]; h++)
      for (long w = 0; w < tiles[2]; w++, sampled++) {
        const Vector *corner = plane + step * (h * width + w);
        Vector tile[MOST_POINTS][MOST_POINTS];
        UNROLLED for (int k = 0; k < inputs; k++)
            sample_input(scheme, corner + k, width, &tile[0][k], MOST_POINTS);
        UNROLLED for (int k = 0; k < n; k++)
            sample_input(scheme, tile[k], 1, sampled + n * k * point, point);
      }
  for (long spare = 0; spare < sizes->tile_count - volume(tiles); spare++)
    ROLLED for (int k = 0; k < n * n; k++) sampled[k * point + spare] = 0.f;
}

// Sample some channels' kernels in one plane of points: [point][channel][PANEL].
// The lanes of `mix` say how much of each of the kernel's three planes that takes.
INLINE void sample_weights(
    int scheme, const Vector *weights, long count, Vector mix, Vector *restrict sampled) {
  const long n = SCHEMES[scheme].points;
  for (long c = 0; c < count; c++, weights += 27, sampled += PANEL) {
    Vector plane[9], rows[MOST_POINTS][3];
    UNROLLED for (int k = 0; k < 9; k++) plane[k] =
        mix[0] * weights[k] + mix[1] * weights[9 + k] + mix[2] * weights[18 + k];
    UNROLLED for (int k = 0; k < 3; k++) sample_kernel(scheme, plane + k, 3, &rows[0][k], 3);
    UNROLLED for (int k = 0; k < n; k++)
        sample_kernel(scheme, rows[k], 1, sampled + n * k * WEIGHTS_STEP, WEIGHTS_STEP);
  }
}

// Multiply the tiles of some sources by their weights, point by point: [panel][point][tile].
INLINE void multiply_tiles(
    int panel, int adding, const Source *sources, long count, const Vector *tiles,
    const Vector *weights, const Sizes *sizes, Vector *restrict products) {
  const long point = sizes->point, block = sizes->points * point;
  for (long k = 0; k < sizes->points;
       k++, tiles += point, products += point, weights += WEIGHTS_STEP)
    for (long tile = 0; tile < sizes->tile_count; tile += ROWS) {
      Vector sums[ROWS][PANEL];
      UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int p = 0; p < panel; p++) sums[r][p] =
          adding ? products[p * block + tile + r] : (Vector)0.f;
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
INLINE void interpolate_tiles(
    int scheme, const Vector *products, const Sizes *sizes, Vector *restrict plane) {
  const long n = SCHEMES[scheme].points, results = SCHEMES[scheme].results;
  const long *tiles = sizes->tiles, width = results * tiles[2], point = sizes->point;
  for (long row = 0; row < tiles[0] * tiles[1]; row++, plane += results * width)
    for (long w = 0; w < tiles[2]; w++, products++) {
      Vector tile[MOST_POINTS][MOST_POINTS];
      UNROLLED for (int k = 0; k < n; k++)
          interpolate(scheme, products + k * point, n * point, &tile[0][k], MOST_POINTS);
      UNROLLED for (int k = 0; k < results; k++)
          interpolate(scheme, tile[k], 1, plane + k * width + results * w, 1);
    }
}

// Undo `read_box` for one block, and write the box.
INLINE void write_box(
    int scheme, const Layer *layer, const Item *item, long block, const Sizes *sizes, Vector *row) {
  const long width = layer->box[2], plane = sizes->results, results = SCHEMES[scheme].results;
  for (long tile = 0; tile < sizes->tiles[0]; tile++)
    for (long h = 0; h < layer->box[1]; h++, row += width) {
      for (long i = 0; i < width; i++) interpolate(scheme, row + i, plane, row + i, plane);
      for (int k = 0; k < results; k++)
        write_row(layer, item, block, results * tile + k, h, row + k * plane);
    }
}

// Sum the products of all the sources, in one plane of points, for `panel` blocks of the target.
APART void multiply_plane(
    const Winograd *job, Vector mix, long block, int panel, const Vector *tiles, const Sizes *sizes,
    Vector *weights, Vector *products) {
  const Source *sources = job->layer.sources;
  long source_count = job->layer.source_count, channels = 0;
  for (long s = 0; s < source_count; s++) channels += sources[s].channels;
  for (long first = 0, done = 0; first < source_count; first += CHUNK / LANES) {
    long count = least(CHUNK / LANES, source_count - first), own = 0;
    for (long s = first; s < first + count; s++) own += sources[s].channels;
    for (int p = 0; p < panel; p++) {
      const Vector *kernels = job->weights + ((block + p) * channels + done) * 27;
      BY_WIDE_SCHEME(job->wide, sample_weights, kernels, own, mix, weights + p);
    }
    const Vector *from = tiles + first * sizes->points * sizes->point;
    if (panel == PANEL) {
      multiply_tiles(PANEL, first > 0, sources + first, count, from, weights, sizes, products);
    } else {
      multiply_tiles(1, first > 0, sources + first, count, from, weights, sizes, products);
    }
    done += own;
  }
}

EXPORT long winograd_scratch(const Winograd *job) {
  const Sizes sizes = sizes_of(job);
  const long count = job->layer.source_count;
  return sizes.depths * (count * sizes.plane + job->layer.blocks_each * sizes.results) +
         sizes.points * ((count + PANEL) * sizes.point + WEIGHTS_STEP);
}

static void run_winograd(Winograd *job, Vector *boxes) {
  Layer *layer = &job->layer;
  const Sizes sizes = sizes_of(job);
  const long count = layer->source_count, depths = sizes.depths,
             points = sizes.points * sizes.point;
  Vector *tiles = boxes + count * depths * sizes.plane;
  Vector *weights = tiles + count * points, *products = weights + sizes.points * WEIGHTS_STEP;
  Vector *results = products + PANEL * points;
  Vector mixes[MOST_POINTS] = {0};
  for (int k = 0; k < 3; k++) mixes[k][k] = 1;
  sample_kernel(job->deep, mixes, 1, mixes, 1);
  for (Item item; take(layer, &item);) {
    const long first = item.first_block, stop = item.stop_block;
    for (long s = 0; s < count; s++)
      BY_DEEP_SCHEME(job->deep, read_box, job, s, &item, &sizes, boxes + s * depths * sizes.plane);
    for (int depth = 0; depth < depths; depth++) {
      for (long s = 0; s < count; s++) {
        const Vector *plane = boxes + (s * depths + depth) * sizes.plane;
        BY_WIDE_SCHEME(job->wide, sample_tiles, plane, &sizes, tiles + s * points);
      }
      for (long block = first; block < stop; block += PANEL) {
        int panel = least(PANEL, stop - block);
        multiply_plane(job, mixes[depth], block, panel, tiles, &sizes, weights, products);
        for (int p = 0; p < panel; p++) {
          Vector *plane = results + ((block + p - first) * depths + depth) * sizes.results;
          BY_WIDE_SCHEME(job->wide, interpolate_tiles, products + p * points, &sizes, plane);
        }
      }
    }
    for (long block = first; block < stop; block++) {
      Vector *planes = results + (block - first) * depths * sizes.results;
      BY_DEEP_SCHEME(job->deep, write_box, layer, &item, block, &sizes, planes);
    }
  }
}
