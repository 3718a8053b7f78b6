# Your model, in MONAI's own names. Make it say what your script does, and then run
#   monai-triton-server add model.yaml --repository my_models
format_version: 1

# A network of MONAI's, with its arguments. For a class of your own, write `network: model.ts`
# (TorchScript) and no weights, or name it as `my_module.MyNet` and add with --trust.
network:
  UNet:
    spatial_dims: 3
    in_channels: 1
    out_channels: 2
    channels: [16, 32, 64, 128, 256]
    strides: [2, 2, 2, 2]
    num_res_units: 2
    norm: batch

# A checkpoint as your trainer saved it, from this file's folder. A list is an ensemble of folds.
weights: best_metric_model.pth

modality: CT  # CT, MR, PT or none

# Your validation transforms. Loading and `keys` may be left out.
transforms:
  - Orientationd: {axcodes: RAS}
  - Spacingd: {pixdim: [1.5, 1.5, 2.0], mode: bilinear}
  - ScaleIntensityRanged: {a_min: -57, a_max: 164, b_min: 0, b_max: 1, clip: true}

# As in sliding_window_inference. A 2-D network on volumes also needs its slices' axis, as in
# `spatial_dim: 2`. Without a window, the network gets the whole image.
window: {roi_size: [96, 96, 96], sw_batch_size: 4, overlap: 0.25, mode: constant}

# From the network's scores to the mask. Invertd undoes the transforms.
postprocessing:
  - Activationsd: {softmax: true}
  - Invertd: {nearest_interp: false}
  - AsDiscreted: {argmax: true}

labels: {1: spleen}

# ensemble: vote       # how folds are joined: mean (of their scores, the default) or vote
# flips: [0, 1, 2]     # average each window over its mirror images along these axes
# channels: [t2, adc]  # the names of several input channels
# weights_key: ema     # where a checkpoint holds several sets of weights
# output: 0            # where the network returns several tensors of the window's size

# To run only in the box around some labels of a model that the repository has:
# crop: {model: total_3mm, labels: [liver], margin_mm: 20}
