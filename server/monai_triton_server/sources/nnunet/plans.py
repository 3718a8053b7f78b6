"""What inference needs of nnU-Net's plans.json, dataset.json and postprocessing.json."""

from typing import Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError, model_validator

from monai_triton_server.plan.stored import Millimetres, Permutation, SpecError, first_fault

_ModelT = TypeVar("_ModelT", bound=BaseModel)
RES_ENC_L = "ResEncL"
_RES_ENC_L_SIZES = {
    "n_stages": 6,
    "features_per_stage": [32, 64, 128, 256, 320, 320],
    "kernel_sizes": [[3, 3, 3]] * 6,
    "strides": [[1, 1, 1]] + [[2, 2, 2]] * 5,
    "n_blocks_per_stage": [1, 3, 4, 6, 6, 6],
    "n_conv_per_stage_decoder": [1] * 5,
}
_SCHEME_OF_NAME = {
    "ct": "CTNormalization",
    "nonorm": "NoNormalization",
    "rescale_to_0_1": "RescaleTo01Normalization",
    "rgb_to_0_1": "RGBTo01Normalization",
}


class Architecture(BaseModel):
    """A network's class and its arguments. The arguments in `imports` are dotted names of classes."""

    network_class_name: str
    arch_kwargs: dict[str, Any] | None = None
    imports: list[str] | None = Field(default=None, alias="_kw_requires_import")


def _with_usual_layers(name: str, dims: int, sizes: dict[str, Any]) -> dict[str, Any]:
    layers = {
        "conv_op": f"torch.nn.Conv{dims}d",
        "conv_bias": True,
        "norm_op": f"torch.nn.InstanceNorm{dims}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": sizes | layers,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }


class Configuration(BaseModel):
    """One entry of the plans, with what it inherits. Its sizes are in the transposed order."""

    patch_size: list[PositiveInt] = Field(min_length=2, max_length=3)
    spacing: list[Millimetres]
    median_image_size_in_voxels: list[float] | None = None
    normalization_schemes: list[str]
    use_mask_for_norm: list[bool | None]
    preprocessor_name: Literal["DefaultPreprocessor"] = "DefaultPreprocessor"
    previous_stage: str | None = None
    resampling_fn_data: str
    resampling_fn_data_kwargs: dict[str, Any]
    resampling_fn_seg: str | None = None  # only a cascade needs these two
    resampling_fn_seg_kwargs: dict[str, Any] = {}
    resampling_fn_probabilities: str
    resampling_fn_probabilities_kwargs: dict[str, Any]
    architecture: Architecture

    @model_validator(mode="before")
    @classmethod
    def _with_architecture(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Complete plans that name only a preset, or that are from before 2024 and imply the layers."""
        if (given.get("architecture") or {}).get("network_class_name") == RES_ENC_L:
            preset = _with_usual_layers("ResidualEncoderUNet", 3, _RES_ENC_L_SIZES)
            return given | {"architecture": preset}
        if "architecture" in given or "UNet_class_name" not in given:
            return given
        name, dims = given["UNet_class_name"], len(given["patch_size"])
        blocks, base = given["n_conv_per_stage_encoder"], given["UNet_base_num_features"]
        sizes = {
            "n_stages": len(blocks),
            "features_per_stage": [
                min(base << stage, given["unet_max_num_features"]) for stage in range(len(blocks))
            ],
            "kernel_sizes": given["conv_kernel_sizes"],
            "strides": given["pool_op_kernel_sizes"],
            "n_conv_per_stage" if name == "PlainConvUNet" else "n_blocks_per_stage": blocks,
            "n_conv_per_stage_decoder": given["n_conv_per_stage_decoder"],
        }
        return given | {"architecture": _with_usual_layers(name, dims, sizes)}

    @model_validator(mode="after")
    def _has_a_spacing_for_each_side(self) -> "Configuration":
        if len(self.spacing) != len(self.patch_size):
            raise ValueError("spacing and patch_size must have as many entries")
        return self


class PlansJson(BaseModel):
    """The content of plans.json."""

    dataset_name: str = "nnunet"
    plans_name: str = ""
    image_reader_writer: str
    label_manager: Literal["LabelManager"] = "LabelManager"
    transpose_forward: Permutation
    original_median_spacing_after_transp: tuple[float, float, float] = (1, 1, 1)
    configurations: dict[str, dict[str, Any]]
    intensities: dict[int, dict[str, Any]] = Field(
        default={},
        validation_alias=AliasChoices(
            "foreground_intensity_properties_per_channel",
            "foreground_intensity_properties_by_modality",
        ),
    )

    def configuration(self, name: str) -> Configuration:
        """Return a configuration with what it inherits. A child's key replaces the parent's value."""
        merged: dict[str, Any] = {}
        line = [name]
        while line[-1]:
            if line[-1] not in self.configurations or line[-1] in line[:-1]:
                raise SpecError(f"plans.json has no configuration {' from '.join(line)}")
            merged = self.configurations[line[-1]] | merged
            line.append(str(self.configurations[line[-1]].get("inherits_from") or ""))
        return parsed(Configuration, merged, f"the configuration {name} in plans.json")


class DatasetJson(BaseModel, coerce_numbers_to_str=True):
    """The content of dataset.json."""

    channel_names: dict[str, str] = Field(
        min_length=1, validation_alias=AliasChoices("channel_names", "modality")
    )
    labels: dict[str, int | list[int]]
    regions_class_order: list[int] | None = None
    # The training set's credits. Its makers may have typed values of any type here.
    citation: Any = None
    reference: Any = None
    licence: Any = Field(default=None, validation_alias=AliasChoices("licence", "license"))

    def channels(self, schemes: list[str]) -> list[str]:
        """Return the channels' names in the order of the files _0000, _0001...

        nnU-Net reads no key, and goes by the order in the file. But a program that sorts JSON puts
        "10" before "2". So numeric keys count, if the plans' normalisation `schemes` agree.
        """
        given = {key.strip(): name for key, name in self.channel_names.items()}
        if not all(map(str.isdecimal, given)):  # people name a channel there, as in {"PET": "CT"}
            return list(self.channel_names)
        by_number = {int(key): name for key, name in given.items()}
        by_key = [by_number[number] for number in range(len(given)) if number in by_number]
        implied = [_SCHEME_OF_NAME.get(name.casefold(), "ZScoreNormalization") for name in by_key]
        keys_count = len(by_key) == len(given) and implied == schemes
        return by_key if keys_count else list(self.channel_names.values())

    @property
    def members(self) -> dict[str, set[int]]:
        """The values of each label or region, in the file's order. `ignore` is left out."""
        listed = {name: v if isinstance(v, list) else [v] for name, v in self.labels.items()}
        return {name: set(values) for name, values in listed.items() if name != "ignore"}

    @property
    def regions(self) -> dict[str, set[int]] | None:
        """The regions that the network has a channel for, or None if it has one for each value."""
        if not any(isinstance(v, list) and len(v) > 1 for v in self.labels.values()):
            return None
        regions = {name: values for name, values in self.members.items() if values != {0}}
        if len(self.regions_class_order or ()) != len(regions):
            raise SpecError(
                "dataset.json needs a regions_class_order, with a value for each region"
            )
        return regions

    @property
    def classes(self) -> int:
        """How many scores the network gives a voxel."""
        return len(self.regions or set().union(*self.members.values()))

    @property
    def foreground(self) -> tuple[int, ...]:
        """The values of the labels, or those that make up the regions, in ascending order."""
        return tuple(sorted(set().union(*self.members.values()) - {0}))

    def input_channels(self, configuration: Configuration) -> int:
        """Return how many channels a network takes. A cascade's has one for each label too."""
        return len(self.channel_names) + len(self.foreground) * bool(configuration.previous_stage)


class _Filter(BaseModel, extra="forbid"):
    labels_or_regions: int | list[int | list[int]]
    background_label: Literal[0] = 0


class PostprocessingJson(BaseModel):
    """What postprocessing.json says, or the pickle beside it."""

    postprocessing_fns: list[Literal["remove_all_but_largest_component_from_segmentation"]]
    postprocessing_kwargs: list[_Filter]

    @property
    def unions(self) -> list[tuple[int, ...]]:
        """For each step, the values of whose union only the largest part is kept."""

        def flat(values: Any) -> list[int]:
            return [n for v in values for n in flat(v)] if isinstance(values, list) else [values]

        return [
            tuple(sorted({*flat(step.labels_or_regions)})) for step in self.postprocessing_kwargs
        ]


def parsed(kind: type[_ModelT], content: Any, name: str) -> _ModelT:
    """Return the content of a file as this `kind`. Errors call the file `name`."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        given = error.errors()[0]["input"]
        shown = f", not {given}" if isinstance(given, str) else ""
        raise SpecError(f"{name} cannot be served: {first_fault(error)}{shown}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise SpecError(f"{name} cannot be served: it lacks a valid {error}") from error
