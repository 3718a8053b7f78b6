"""Prove a model: choose the scan, run the makers' code on it, and compare. A chain is proved whole."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.adding import check_scan
from monai_triton_server.adding.check_scan import CheckScan
from monai_triton_server.adding.draft import Draft
from monai_triton_server.adding.proof import ProofComparison
from monai_triton_server.adding.stages import ChainBuilder, StageModel
from monai_triton_server.engine.scores import Network
from monai_triton_server.messages import Say
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import UNPROVED_STAGE, Export, Proof
from monai_triton_server.sources.base import TrainedModel
from monai_triton_server.sources.references import ReducedRun, RunReference


def can_prove(trained: TrainedModel) -> bool:
    """Whether any of the makers' code can be run."""
    return callable(trained.reference) or bool(trained.chain_reference)


@dataclass(frozen=True)
class Prover:
    """Proves drafts on the scan in `paths`, or else on a synthetic one."""

    chains: ChainBuilder
    paths: Sequence[Path]
    say: Say

    def prove(
        self, draft: Draft, stages: Sequence[StageModel], export: Export, own: Sequence[Network]
    ) -> Proof:
        """Prove the whole chain if the makers' code runs it and finds something, else stage by stage.

        `export` and `own` are of the draft's own network. Raises if anything disagrees.
        """
        trained, records = draft.trained, tuple(map(self.chains.record, stages))
        plan = compile_plan(draft.spec, export.model_copy(update={"stages": records}))
        networks = [*own, *(fold for stage in stages for fold in self.chains.networks(stage))]
        alone, proof = trained.reference if callable(trained.reference) else None, None
        if trained.chain_reference:
            scan = self._scan(draft, plan, own[0])
            proof = self._compare(plan, networks, trained.chain_reference, scan, last_try=not alone)
        if alone and not (proof and proof.proved != "nothing"):
            scan = self._scan(draft, plan, own[0], crop_by=networks[len(own) :])
            proof = self._compare(replace(plan, stages=()), own, alone, scan, last_try=True)
            caveats = [self._caveat(stage) for stage in stages]
            proof = proof.model_copy(update={"caveats": (*proof.caveats, *caveats)})
        assert proof
        for caveat in (caveat for caveat in proof.caveats if caveat not in trained.changes):
            self.say(f"Note: {caveat}.")
        if trained.needs_proof and not proof.is_conclusive:
            raise MonaiTritonError(trained.needs_proof)
        return proof

    def _caveat(self, stage: StageModel) -> str:
        """Prove a stage by itself, or take a served model's own proof."""
        proof = stage.stored.proof if stage.stored and not stage.draft else None
        if stage.draft and can_prove(stage.draft.trained):
            self.say(f"Proving the stage {stage.name}...")
            own = self.chains.networks(stage)[: len(stage.draft.plan.networks)]
            proof = self.prove(stage.draft, stage.earlier, self.chains.record(stage), own)
        outcome = "was proved by itself" if proof and proof.is_conclusive else UNPROVED_STAGE
        return f"the stage {stage.name} {outcome}"

    def _scan(
        self, draft: Draft, plan: Plan, network: Network, crop_by: Sequence[Network] = ()
    ) -> CheckScan:
        """A given scan is cut as the chain would cut it, if the networks to `crop_by` are given."""
        folder, order = self._folder(), draft.reordering
        if not self.paths:
            size = draft.exporter.shape[1:]
            return check_scan.synthetic_scan(plan, size, network, order, folder)
        if crop_by and plan.is_cropped:
            return check_scan.cropped_scan(plan, self.paths, crop_by, order, folder)
        return check_scan.given_scan(plan, self.paths, order, folder)

    def _compare(
        self,
        plan: Plan,
        networks: Sequence[Network],
        run: RunReference,
        scan: CheckScan,
        *,
        last_try: bool,
    ) -> Proof:
        reference, said = run(scan.reference_files, self._folder()), list[str]()
        if any(reference.reduced_runs):
            plan, networks = _reduced(plan, iter(networks), iter(reference.reduced_runs))
        scan = scan.rounded_as(reference.affine)
        proof = ProofComparison(plan, networks, reference, scan, said.append).prove()
        for line in said if last_try or proof.proved != "nothing" else ():
            self.say(line)
        return proof

    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.chains.scratch))


def _reduced(
    plan: Plan, networks: Iterator[Network], runs: Iterator[ReducedRun | None]
) -> tuple[Plan, list[Network]]:
    """Return the chain with only the folds and the flips that the makers' code has run."""
    kept, stages = list(itertools.islice(networks, len(plan.networks))), []
    if run := next(runs):
        (part,), kept = plan.parts, kept[: run.folds]
        part = replace(part, networks=part.networks[: run.folds], mirror_axes=run.mirror_axes)
        plan = replace(plan, parts=(part,))
    for stage in plan.stages:
        earlier, own = _reduced(stage.plan, networks, runs)
        stages.append(replace(stage, plan=earlier))
        kept += own
    return replace(plan, stages=tuple(stages)), kept
