"""A bundle as a `PipelineSpec`."""

import math

import nibabel.orientations

from monai_triton_server.messages import Say
from monai_triton_server.plan import compiler
from monai_triton_server.plan.labels import mask_labels
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY, SCAN_KEY
from monai_triton_server.plan.stored import Input, Label, NetworkRef, PipelineSpec, SpecError, Step
from monai_triton_server.plan.tiling import Tiling
from monai_triton_server.sources.bundle import chains
from monai_triton_server.sources.bundle.config import Bundle, Config

# Assumed of a scan that comes without an affine.
_TYPICAL_SPACING_MM = {"CT": (0.8, 0.8, 5.0)}
_GPU_BATCH_BYTES = 192 * 2**20
_MAX_GPU_BATCH = 16
_CLASS_FORMATS = ("classification", "classes", "probabilities")


def describe(
    bundle: Bundle, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
) -> tuple[PipelineSpec, tuple[int, ...]]:
    """The spec, and the shape of a typical input of the network, channels first."""
    say(f"Reading {bundle.name}. Its expressions and scripts run now, and never in the server.")
    recipe = bundle.recipe
    image, pred = _data_format(bundle, "inputs"), _data_format(bundle, "outputs")
    pre = chains.preprocessing(bundle)
    inputs = _channel_count(bundle, image, "in_channels")
    classes = _channel_count(bundle, pred, "out_channels")
    post, inferer = chains.postprocessing(bundle, classes), chains.inferer(bundle)
    size = _input_size(bundle, pre, inferer, image)
    segmenting = "SlidingWindow" in inferer["_target_"] or not (
        pred.get("format") in _CLASS_FORMATS
        or 0 < len(pred.get("spatial_shape", ())) < len(size)
        or pred.get("spatial_shape") == [1, classes]
    )
    if segmenting and len(size) != 3:
        raise SpecError(
            "2-D segmentation cannot be served; only 3-D segmentation and classification can"
        )
    if segmenting:
        labels = mask_labels(
            compiler.compile_decoding(post),
            classes,
            dict(enumerate(_names(pred, classes, "label"))),
        )
    else:  # a single output is the probability of the second of two classes
        names = _names(pred, max(classes, 2), "class")
        labels = tuple(Label(value=index, name=name) for index, name in enumerate(names))
    if segmenting and not recipe.mask_shape:
        _return_to_scan(pre, post, axis_order, say)
    modality = str(image.get("modality", "none"))
    spec = PipelineSpec(
        task="segmentation" if segmenting else "classification",
        input=Input(
            channels=tuple(_names(image, inputs, "channel")) if inputs > 1 else ("image",),
            spatial_dims=3 if len(size) == 3 else 2,
            modality=None if modality.lower() in ("none", "n/a") else modality,
            hounsfield=image.get("format") == "hounsfield",
        ),
        preprocessing=tuple(pre),
        inferer=inferer,
        network=NetworkRef(
            model=network_name,
            input=recipe.network_tensors[0],
            output=recipe.network_tensors[1],
            out_channels=classes,
            gpu_batch=_gpu_batch(compiler.compile_tiling(inferer), inputs + classes),
        ),
        postprocessing=tuple(post),
        labels=labels,
        keep_largest=keep_largest or bool(_find(post, "KeepLargestConnectedComponentd")),
        mask_shape=recipe.mask_shape,
    )
    typical = _TYPICAL_SPACING_MM.get(modality) or compiler.compile_plan(spec).spacing_mm
    placed = spec.input.model_copy(update={"typical_spacing_mm": typical or (1.0, 1.0, 1.0)})
    return spec.model_copy(update={"input": placed}), (inputs, *size)


def _input_size(bundle: Bundle, pre: list[Step], inferer: Step, image: Config) -> tuple[int, ...]:
    resized = (_find(pre, "Resized") or {}).get("spatial_size")
    for size in (inferer.get("roi_size"), resized, image.get("spatial_shape")):
        if isinstance(size, list) and size and all(isinstance(n, int) and n > 0 for n in size):
            return tuple(size)
    side, dims = inferer.get("roi_size"), bundle.network_argument("spatial_dims") or 3
    return (side if isinstance(side, int) and side > 0 else 64,) * dims


def _data_format(bundle: Bundle, side: str) -> Config:
    entries = bundle.metadata.get("network_data_format", {}).get(side, {})
    return dict(next(iter(entries.values()), {}))


def _channel_count(bundle: Bundle, data_format: Config, argument: str) -> int:
    count = bundle.network_argument(argument) or data_format.get("num_channels")
    if not isinstance(count, int):
        raise SpecError(f"neither the network nor metadata.json states the bundle's {argument}")
    return count


def _names(data_format: Config, count: int, kind: str) -> list[str]:
    given = data_format.get("channel_def") or data_format.get("label_def") or {}
    return [str(given.get(str(index), f"{kind} {index}")) for index in range(count)]


def _gpu_batch(inferer: Tiling, channels: int) -> int:
    if inferer.window is None:
        return 1
    fitting = _GPU_BATCH_BYTES // (4 * channels * math.prod(inferer.window))
    return max(min(fitting, _MAX_GPU_BATCH), inferer.sw_batch_size)


def _return_to_scan(pre: list[Step], post: list[Step], axis_order: str | None, say: Say) -> None:
    """Complete the chains, so that the mask lies on the scan's grid whatever its axis order."""
    if compiler.reorients(pre):
        if axis_order:
            raise SpecError("--axis-order is for bundles with no Orientation step; this has one")
    elif axis_order:
        try:
            axes = nibabel.orientations.axcodes2ornt(axis_order.upper())[:, 0]
        except ValueError:
            axes = []
        if sorted(axes) != [0, 1, 2]:
            raise SpecError(f"--axis-order takes three codes such as RAS or LPS, not {axis_order}")
        codes = axis_order.upper()
        pre.insert(0, {"_target_": "Orientationd", "keys": IMAGE_KEY, "axcodes": codes})
    else:
        late = " at its start" if _find(pre, "Orientationd") else ""
        say(
            f"Warning: the bundle has no Orientation step{late}, so its result depends on a scan's "
            "voxel order. State the order that it was trained on with --axis-order (such as RAS)."
        )
    spatial = {step["_target_"] for step in pre if compiler.moves_voxels(step)}
    invert = _find(post, "Invertd")
    if invert and not spatial:
        post.remove(invert)
    elif spatial - {"Orientationd", "Spacingd"} and not invert:
        # By the affines: MONAI's nearest inverse of a Resize is half a voxel off.
        matching = {"key_dst": SCAN_KEY, "mode": "nearest", "padding_mode": "zeros"}
        post.append({"_target_": "ResampleToMatchd", "keys": PRED_KEY, **matching})
    elif spatial and not invert:
        post.append({"_target_": "Invertd", "keys": PRED_KEY, "nearest_interp": True})
    elif invert:
        discrete = any(step.get("argmax") for step in post[: post.index(invert)])
        if discrete and not invert["nearest_interp"]:
            say(
                "Warning: the bundle interpolates label values. They are rounded, so where label 2 "
                "meets the background a rim of label 1 appears."
            )


def _find(steps: list[Step], name: str) -> Step | None:
    return next((step for step in steps if step["_target_"] == name), None)
