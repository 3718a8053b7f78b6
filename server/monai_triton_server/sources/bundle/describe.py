"""A bundle as a `PipelineSpec`."""

import re

from monai_triton.core.summary import some
from monai_triton_server.messages import Say
from monai_triton_server.plan import compiler, labels, stored
from monai_triton_server.plan.ops.decoding import Argmax
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY, SCAN_KEY
from monai_triton_server.plan.steps import turns_to
from monai_triton_server.plan.stored import Label, SpecError, Step
from monai_triton_server.sources.axis_order import TAKES_NO_ORDER, orientation_step
from monai_triton_server.sources.base import gpu_batch, pred_step
from monai_triton_server.sources.bundle import chains
from monai_triton_server.sources.bundle.config import Bundle, Config, without
from monai_triton_server.sources.bundle.steps import inferer_step
from monai_triton_server.sources.bundle.workflow import Workflow

# Assumed of a scan that comes without an affine.
_TYPICAL_SPACING_MM = {"CT": (0.8, 0.8, 5.0)}
_WHOLE_IMAGE = {"_target_": "SimpleInferer"}
_CLASS_FORMATS = ("classification", "classes", "probabilities")


class ParsedBundle:
    """All that a bundle's configuration says of its way from a file to a result."""

    def __init__(self, workflow: Workflow) -> None:
        """Raise for any step or option that cannot be served, and name it."""
        self.workflow, bundle = workflow, workflow.bundle
        self.image, pred = _data_format(bundle, "inputs"), _data_format(bundle, "outputs")
        key = IMAGE_KEY if workflow.evaluator else None
        self.before = chains.InputChain(bundle.resolved(workflow.pre), key)
        inputs = _channel_count(workflow, self.image, "in_channels")
        self.classes = _channel_count(workflow, pred, "out_channels", "num_classes")
        post = workflow.post and bundle.resolved(workflow.post)
        self.pred_keys = workflow.pred_keys or [PRED_KEY]  # one for each fold
        if workflow.is_ensemble and not workflow.pred_keys:
            named = set(re.findall(r"'(pred_\d+)'", str(post)))
            self.pred_keys = [f"pred_{fold}" for fold in range(len(named))]
        self.after = chains.OutputChain(post, self.before, self.pred_keys, self.classes)
        given = bundle.resolved(workflow.inferer) if workflow.inferer else _WHOLE_IMAGE
        if not isinstance(given, dict):
            raise SpecError(
                f"the inferer {type(given).__name__} cannot be served: an expression builds it"
            )
        self.inferer = inferer_step(given)
        stated = (pred.get("channel_def"), pred.get("label_def"))
        own = (bundle.config.get(key) for key in ("labels", "label_names"))
        self.names = next(filter(None, map(_by_number, (*stated, *own))), {})  # of the classes
        size = _input_size(self)
        self.shape = (inputs, *size)  # of a typical input of the network
        self.segmenting = self.inferer["_target_"] != "SimpleInferer" or not (
            pred.get("format") in _CLASS_FORMATS
            or 0 < len(pred.get("spatial_shape", ())) < len(size)
            or pred.get("spatial_shape") == [1, self.classes]
        )


def describe(
    parsed: ParsedBundle, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
) -> stored.PipelineSpec:
    """Return the bundle's spec, with any further steps that put the mask on the scan's grid."""
    bundle, classes, inferer = parsed.workflow.bundle, parsed.classes, parsed.inferer
    recipe, names = bundle.recipe, parsed.names
    pre, post = list(parsed.before.steps), list(parsed.after.steps)
    given = _input(parsed)
    planar = parsed.segmenting and given.spatial_dims == 2
    tiling = compiler.compile_tiling(inferer, planar)
    channels = parsed.shape[0] + classes
    batch = max(gpu_batch(tiling.window, channels), tiling.sw_batch_size) if tiling.window else 1
    if axis_order:
        if not parsed.segmenting or planar or recipe.mask_shape or turns_to(pre):
            raise SpecError(TAKES_NO_ORDER)
        pre.insert(0, orientation_step(axis_order))
    if parsed.segmenting:
        _without_background(post, classes, names)
        decoding = compiler.compile_decoding(post, planar)
        found = labels.mask_labels(decoding, classes, names)
        _check_names(found, names, classes - 1 if Argmax() in decoding else 0, say)
        if not recipe.mask_shape:
            _return_to_scan(pre, post, say)
    elif parsed.pred_keys[1:] or recipe.flips:
        raise SpecError("a classifier cannot be served as an ensemble, or with flips")
    else:  # a single output is the probability of the second of two classes
        values = range(max(classes, 2))
        found = tuple(Label(value=v, name=names.get(v, f"class {v}")) for v in values)
    spec = stored.PipelineSpec(
        task="segmentation" if parsed.segmenting else "classification",
        input=given,
        preprocessing=tuple(pre),
        inferer=inferer,
        network=stored.NetworkRef(
            model=network_name,
            input=recipe.network_tensors[0],
            output=recipe.network_tensors[1],
            out_channels=classes,
            gpu_batch=batch,
            folds=len(parsed.pred_keys),
        ),
        postprocessing=tuple(post),
        labels=found,
        keep_largest=keep_largest or bool(_find(post, "KeepLargestConnectedComponentd")),
        mask_shape=recipe.mask_shape,
        flips=tuple(axis for axis in sorted(set(recipe.flips)) if axis != tiling.slice_axis),
    )
    typical = (
        _TYPICAL_SPACING_MM.get(given.modality or "") or compiler.compile_plan(spec).spacing_mm
    )
    placed = spec.input.model_copy(update={"typical_spacing_mm": typical or (1.0, 1.0, 1.0)})
    return spec.model_copy(update={"input": placed})


def _input(parsed: ParsedBundle) -> stored.InputSpec:
    image, before = parsed.image, parsed.before
    count, joined = parsed.shape[0], len(before.origins)
    for step in reversed(before.steps):  # back from the network's channels to the scan's
        count -= len(step["spatial_dims"]) if step["_target_"] == "AddCoordinateChannelsd" else 0
        count //= step["repeats"] if step["_target_"] == "RepeatChanneld" else 1
    if joined > 1 and count != joined:
        raise SpecError("ConcatItemsd can be served only on keys that have one channel each")
    names = _by_number(image.get("channel_def"))
    named = tuple(names.get(c, f"channel {c}") for c in range(count))
    channels = before.inputs if joined > 1 else named
    dims = 3 if parsed.inferer["_target_"] == "SliceInferer" else len(parsed.shape[1:])
    if before.channel_dim not in (None, 0, -1, dims):
        raise SpecError(
            f"channel_dim {before.channel_dim} cannot be served: it is one of the image's axes"
        )
    modality = str(image.get("modality", "none"))
    channels = tuple(name.replace(",", ";") for name in channels)  # a config joins them by commas
    return stored.InputSpec(
        channels=channels if channels[1:] else ("image",),
        spatial_dims=3 if dims == 3 else 2,
        modality=None if modality.lower() in ("none", "n/a") else modality,
        hounsfield=image.get("format") == "hounsfield",
    )


def _input_size(parsed: ParsedBundle) -> tuple[int, ...]:
    workflow, pre, inferer = parsed.workflow, parsed.before.steps, parsed.inferer
    dims = 2 if inferer["_target_"] == "SliceInferer" else workflow.network_argument("spatial_dims")
    fixed = (_find(pre, "Resized") or _find(pre, "ResizeWithPadOrCropd") or {}).get("spatial_size")
    for size in (inferer.get("roi_size"), fixed, parsed.image.get("spatial_shape")):
        if isinstance(size, list) and size and len(size) == (dims or len(size)):
            if all(isinstance(n, int) and n > 0 for n in size):
                return tuple(size)
            dims = len(size)
    side = inferer.get("roi_size")
    return (side if isinstance(side, int) and side > 0 else 64,) * (dims or 3)


def _data_format(bundle: Bundle, side: str) -> Config:
    entries = bundle.metadata.get("network_data_format", {}).get(side, {})
    return dict(entries.get(IMAGE_KEY) or entries.get(PRED_KEY) or next(iter(entries.values()), {}))


def _channel_count(workflow: Workflow, data_format: Config, argument: str, other: str = "") -> int:
    count = workflow.network_argument(argument) or data_format.get("num_channels")
    count = count or (other and workflow.network_argument(other))
    if not isinstance(count, int):
        raise SpecError(f"neither the network nor metadata.json states the bundle's {argument}")
    return count


def _by_number(names: object) -> dict[int, str]:
    """Return names by number. They may be given as a list, or as a mapping in either direction."""
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        return {}
    numbered = {int(key): str(name) for key, name in names.items() if str(key).isdecimal()}
    return numbered or {n: str(name) for name, n in names.items() if isinstance(n, int)}


def _check_names(found: tuple[Label, ...], names: dict[int, str], last: int, say: Say) -> None:
    """Show the labels' names, which no proof can check. `last` is an argmax's last class, or 0."""
    one_short = last > 1 and names.keys() == set(range(last)) and not labels.is_background(names[0])
    if one_short and any(label.name == f"label {last}" for label in found):
        raise SpecError(
            f"the model names class 0 {names[0]}, and has no name for class {last}. Class 0 is the "
            "background, so every name seems to be off by one: number the structures from 1"
        )
    apart = any(label.channel for label in found)
    listed = [f"{f'channel {x.channel}' if apart else x.value} = {x.name}" for x in found]
    say(f"Labels: {some(listed, 8)}.")
    unnamed = [label.name for label in found if re.fullmatch(r"label \d+", label.name)]
    if unnamed and any(names.keys()):
        say(
            f"Warning: the model names some labels, but not {some(unnamed)}. Check that its names "
            "are numbered as the network's classes are, in which 0 is the background."
        )


def _without_background(post: list[Step], classes: int, names: dict[int, str]) -> None:
    """Change the steps so that a mask with a channel for each class has none for the background."""
    decoding = compiler.compile_decoding(post)
    places = labels.places(decoding, classes) or {}
    channels = max((place.channel for place in places.values()), default=0)
    softmax = any(step.get("softmax") for step in post)
    named = labels.is_background(names.get(0)) and max(names) < classes
    if channels and Argmax() in decoding:  # one-hot, so one channel of labels says the same
        if post[-1].get("argmax") and post[-1].get("threshold") is None:
            post[-1] = without(post[-1], "to_onehot")
        else:
            post.append(pred_step("AsDiscreted", argmax=True))
    elif channels and (named or (softmax and 0 not in names)):
        post.append(pred_step("PickChannelsd", channels=list(range(1, channels + 1))))


def _return_to_scan(pre: list[Step], post: list[Step], say: Say) -> None:
    """Complete the chain, so that the mask lies on the scan's grid."""
    spatial = {step["_target_"] for step in pre if compiler.moves_voxels(step)}
    invert = _find(post, "Invertd")
    if invert and not spatial:
        post.remove(invert)
    elif "Transposed" in spatial and not invert:
        raise SpecError(
            "Transposed cannot be served without Invertd: it leaves no trace in the affine"
        )
    elif spatial - {"Orientationd", "Spacingd"} and not invert:
        # By the affines: MONAI's nearest inverse of a Resize is half a voxel off.
        matching = {"key_dst": SCAN_KEY, "mode": "nearest", "padding_mode": "zeros"}
        post.append(pred_step("ResampleToMatchd", **matching))
    elif spatial and not invert:
        post.append(pred_step("Invertd", nearest_interp=True))
    elif invert:
        discrete = any(step.get("argmax") for step in post[: post.index(invert)])
        if discrete and not invert["nearest_interp"]:
            say(
                "Warning: the bundle interpolates label values. They are rounded, so where label 2 "
                "meets the background a rim of label 1 appears."
            )


def _find(steps: list[Step], name: str) -> Step | None:
    return next((step for step in steps if step["_target_"] == name), None)
