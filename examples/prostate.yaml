# TAPS, a published model of the prostate on T2 MR (LaViolette lab, MIT licence):
# https://github.com/laviolette-lab/taps. These are the steps of its release 0.1.0.
network:
  SegResNetDS:
    spatial_dims: 3
    in_channels: 1
    out_channels: 1
    init_filters: 32
    dsdepth: 4
    act: [mish, {inplace: true}]
    norm: [group, {num_groups: 8}]
weights: model_v1.pth
modality: MR
labels: {1: prostate}

transforms:
  - Orientationd: {axcodes: RAS}
  - Spacingd: {pixdim: [0.8, 0.8, 3.0]}
  - NormalizeIntensityd: {nonzero: true, channel_wise: true}
  - CropForegroundd: {margin: 5}

window: {roi_size: [128, 128, 32], mode: gaussian, overlap: 0.5}

# Its makers take the threshold on the network's grid, and bring the labels back.
postprocessing:
  - Activationsd: {sigmoid: true}
  - AsDiscreted: {threshold: 0.5}
  - Invertd: {nearest_interp: true}
