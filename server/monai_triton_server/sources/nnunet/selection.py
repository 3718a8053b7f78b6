"""Which of the trained configurations at a path `add` serves, and with which post-processing."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say
from monai_triton_server.sources.base import SourceOptions
from monai_triton_server.sources.nnunet.best import INFORMATION, BestConfiguration
from monai_triton_server.sources.nnunet.folders import TrainedFolder, find
from monai_triton_server.sources.nnunet.members import MemberReader, NnunetMember


@dataclass(frozen=True)
class NnunetResults:
    """The trained configurations that were `found` at the path `text`."""

    text: str
    found: Sequence[TrainedFolder]
    scratch: Path

    def select(
        self, options: SourceOptions, say: Say
    ) -> tuple[NnunetMember, list[tuple[int, ...]]]:
        """Return the configuration that runs last, and the unions of the post-processing."""
        if options.weights_key:
            raise MonaiTritonError("--weights-key is not for nnU-Net, whose weights have one place")
        if options.configuration or not (best := self._best(say)):
            chosen = [_with_weights(self._named(options.configuration), options.weights)]
            last = MemberReader(chosen, options, self.scratch, say).last()
            return last, chosen[0].largest_parts(last.model.folds)
        members, unions = best.members(self.found), best.unions()
        say(
            f"nnUNetv2_find_best_configuration chose {best}, with fold(s) {', '.join(best.folds)}. "
            "--configuration takes another."
        )
        named = (replace(own, configuration=own.named[1]) for own in members)
        chosen = [_with_weights(own, options.weights) for own in named]
        if not (options.folds or chosen[0].fold):
            options = replace(options, folds=best.folds)
        last = MemberReader(chosen, options, self.scratch, say).last()
        dataset = last.model.dataset
        known = {0, *dataset.foreground, *(dataset.regions_class_order or ())}
        if unknown := {value for union in unions for value in union} - known:
            raise best.refusal(f"its post-processing is of a label {min(unknown)} that it lacks")
        return last, unions

    def _best(self, say: Say) -> BestConfiguration | None:
        """Return nnU-Net's choice, if the path leads to one dataset, and there is a choice to make."""
        datasets = {str(own.dataset): own.dataset for own in self.found}
        dataset = datasets.popitem()[1]
        if datasets or not (dataset and (dataset / INFORMATION).exists()):
            return None
        if self.found[1:]:
            return BestConfiguration.read(dataset)
        # An export of one configuration has the file too, whatever that chooses.
        only = self.found[0].folder.name
        try:
            if (best := BestConfiguration.read(dataset)).has_ensemble_folder:
                return best
            best.members(self.found)
            best.unions()
        except MonaiTritonError as error:
            say(f"Warning: {only} is served as if --configuration named it. {error}.")
        return None

    def _named(self, wanted: str | None) -> TrainedFolder:
        chosen = [r for r in self.found if wanted in (None, r.named[1], r.folder.name)]
        if wanted and len(self.found) == 1:  # the folder may have been renamed
            chosen = chosen or [replace(self.found[0], configuration=wanted)]
        if len(chosen) == 1:
            return chosen[0]
        names = [results.named[1] for results in self.found]
        if len(set(names)) < len(names):
            names = [results.folder.name for results in self.found]
        cure = f"say which with --configuration: {', '.join(names)}"
        if len(set(names)) < len(names):
            cure = f"give the folder of one, such as {self.found[0].folder}"
        holds = "several trained models" if chosen else f"no configuration {wanted}"
        raise MonaiTritonError(f"{self.text} holds {holds}; {cure}")


def _with_weights(results: TrainedFolder, weights: Path | None) -> TrainedFolder:
    if not weights:
        return results
    if len(weights.parts) == 1 and not weights.exists():
        return replace(results, checkpoint=weights.name)
    own = next(iter(find(weights)), None)
    if not own or os.path.realpath(str(own.folder)) != os.path.realpath(str(results.folder)):
        raise MonaiTritonError(
            f"{weights} is not in a fold of {results.folder.name}. For nnU-Net, --weights "
            "names each fold's file, such as checkpoint_best.pth."
        )
    return replace(own, configuration=results.configuration)
