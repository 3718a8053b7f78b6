// Any other convolution, strided and transposed ones too, as a matrix product over tables.
//
// A box of the sources is read into the scratch. Each result is a sum over taps, and each tap is
// one value of that scratch times a vector of weights. direct.py says where the taps lie.
#pragma once
#include "rows.h"

// The voxels of a transposed convolution's target take turns in using a few sets of taps.
typedef struct {
  long first_tap, tap_count;
  long place;  // added to each row's
} Phase;

typedef struct {
  Layer layer;
  long planar;                    // each source is one channel, and not a block
  long stride[3], spread[3];      // the source's voxels and the target's, from row to row
  long padding[3], read_size[3];  // of the box that is read
  const Vector *weights;          // [target's block][tap]
  const int *taps;                // in floats from a row's start
  long tap_count;
  const Phase *phases;
  long phase_count;
  const int *starts, *places;  // of each row, in the box that is read and in the results
  long row_count;              // a multiple of ROWS
} Direct;

INLINE void read_plane_row(
    const Source *source, const long size[3], long d, long h, long w, long count,
    float *restrict row) {
  const long start = row_start(size, d, h), first = least(most(-w, 0), count);
  const long stop = start < 0 ? first : most(least(size[2] - w, count), first);
  __builtin_memset(row, 0, count * sizeof(float));
  __builtin_memcpy(
      row + first, (const float *)source->data + start + w + first, (stop - first) * sizeof(float));
}

APART void read_sources(const Direct *job, const Item *item, float *row) {
  const Layer *layer = &job->layer;
  const long *size = layer->source_size, width = job->read_size[2];
  long from[3];
  for (int axis = 0; axis < 3; axis++)
    from[axis] = item->origin[axis] / job->spread[axis] * job->stride[axis] - job->padding[axis];
  for (const Source *source = layer->sources; source < layer->sources + layer->source_count;
       source++)
    for (long d = from[0]; d < from[0] + job->read_size[0]; d++)
      for (long h = from[1]; h < from[1] + job->read_size[1]; h++) {
        if (job->planar) {
          read_plane_row(source, size, d, h, from[2], width, row);
        } else {
          prefetch_row(source, size, d + 1, h, from[2], width);
          read_row(source, size, d, h, from[2], width, (Vector *)row);
        }
        row += width * (job->planar ? 1 : LANES);
      }
}

INLINE void multiply_rows(
    int panel, const Direct *job, const Phase *phase, long block, const float *read,
    Vector *restrict results) {
  const Vector *weights = job->weights + block * job->tap_count + phase->first_tap;
  const Vector *second = weights + job->tap_count;
  const int *taps = job->taps + phase->first_tap;
  const long count = phase->tap_count, box = volume(job->layer.box);
  for (long row = 0; row < job->row_count; row += ROWS) {
    const float *starts[ROWS];
    Vector sums[ROWS][PANEL] = {0};
    UNROLLED for (int r = 0; r < ROWS; r++) {
      starts[r] = read + job->starts[row + r];
      __asm__("" : "+r"(starts[r]));  // or the compiler adds each pointer up again for each tap
    }
    ROLLED for (long tap = 0; tap < count; tap++) UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int p = 0; p < panel; p++) sums[r][p] +=
        starts[r][taps[tap]] * (p ? second : weights)[tap];
    UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int p = 0; p < panel; p++)
        results[p * box + phase->place + job->places[row + r]] = sums[r][p];
  }
}

EXPORT long direct_scratch(const Direct *job) {
  long read = job->layer.source_count * volume(job->read_size);
  return PANEL * volume(job->layer.box) + (job->planar ? parts(read, LANES) : read);
}

static void run_direct(Direct *job, Vector *results) {
  Layer *layer = &job->layer;
  const long *box = layer->box;
  float *read = (float *)(results + PANEL * volume(box));
  for (Item item; take(layer, &item);) {
    read_sources(job, &item, read);
    for (long block = item.first_block; block < item.stop_block; block += PANEL) {
      int panel = least(PANEL, item.stop_block - block);
      for (const Phase *phase = job->phases; phase < job->phases + job->phase_count; phase++) {
        if (panel == PANEL) {
          multiply_rows(PANEL, job, phase, block, read, results);
        } else {
          multiply_rows(1, job, phase, block, read, results);
        }
      }
      Vector *row = results;
      for (int p = 0; p < panel; p++)
        for (long d = 0; d < box[0]; d++)
          for (long h = 0; h < box[1]; h++, row += box[2])
            write_row(layer, &item, block + p, d, h, row);
    }
  }
}
