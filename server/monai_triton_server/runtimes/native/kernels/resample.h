// Upsampling, pooling and copying: along each axis, a voxel is a mix of two of the source's.
#pragma once
#include "rows.h"

typedef struct {
  long first, second;
  float first_share, second_share;
} Mix;

typedef struct {
  Layer layer;          // its boxes hold whole rows
  const Mix *mixes[3];  // for each of the target's positions along each axis
} Resample;

EXPORT long resample_scratch(const Resample *job) {
  return 2 * job->layer.source_size[2] + job->layer.target_size[2];
}

static void run_resample(Resample *job, Vector *read) {
  Layer *layer = &job->layer;
  const long *size = layer->source_size, width = size[2];
  Vector *mixed = read + width, *row = mixed + width;
  for (Item item; take(layer, &item);)
    for (long block = item.first_block; block < item.stop_block; block++)
      for (long d = 0; d < least(layer->box[0], layer->target_size[0] - item.origin[0]); d++)
        for (long h = 0; h < least(layer->box[1], layer->target_size[1] - item.origin[1]); h++) {
          Mix deep = job->mixes[0][item.origin[0] + d], high = job->mixes[1][item.origin[1] + h];
          for (long i = 0; i < width; i++) mixed[i] = 0.f;
          for (int corner = 0; corner < 4; corner++) {
            float share = (corner & 2 ? deep.second_share : deep.first_share) *
                          (corner & 1 ? high.second_share : high.first_share);
            if (share == 0) continue;
            read_row(
                layer->sources + block, size, corner & 2 ? deep.second : deep.first,
                corner & 1 ? high.second : high.first, 0, width, read);
            for (long i = 0; i < width; i++) mixed[i] += share * read[i];
          }
          for (long i = 0; i < layer->target_size[2]; i++) {
            Mix wide = job->mixes[2][i];
            row[i] = wide.first_share * mixed[wide.first] + wide.second_share * mixed[wide.second];
          }
          write_row(layer, &item, block, d, h, row);
        }
}
