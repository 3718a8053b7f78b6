"""Train the shipped demo network: `python -m monai_triton_server.demo.train`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.losses import DiceCELoss
from monai.transforms import Compose, SpatialPad
from numpy.typing import NDArray

from monai_triton_server.demo.phantom import centred_affine, make_phantom

BUNDLE = Path(__file__).parent / "bundle"
TRAINING_SEEDS = range(1000, 1060)  # the demo and the tests use seeds below 1000
STEPS = 1800
BATCH = 4
PATCH = 96


def _example(seed: int, preprocessing: Compose) -> torch.Tensor:
    """Return a random scan's image and truth, as two channels on the network's grid."""
    random = np.random.default_rng(seed)
    spacing_mm = random.uniform((1.0, 1.0, 1.5), (2.5, 2.5, 5.0))
    extent_mm = random.uniform((340, 270, 120), (420, 380, 280))
    shape = tuple(int(n) for n in extent_mm / spacing_mm)
    affine = centred_affine(shape, spacing_mm, (0, 0, random.uniform(-40, 40)))
    phantom = make_phantom(seed, shape, affine, spleen_scale=random.uniform(0.4, 1.6))
    # The truth goes through the same chain, as the two ends of its intensity window.
    pair = np.stack([phantom.voxels, np.where(phantom.spleen, 164, -57)]).astype(np.float32)
    image = preprocessing({"image": MetaTensor(pair, affine=torch.as_tensor(affine))})["image"]
    return SpatialPad((PATCH,) * 3)(image).as_subclass(torch.Tensor).half()


def _patch(
    example: torch.Tensor, centre: NDArray[np.int32], random: np.random.Generator
) -> torch.Tensor:
    room = np.array(example.shape[1:]) - PATCH
    near_spleen = np.clip(centre - PATCH // 2 + random.integers(-48, 49, 3), 0, room)
    x, y, z = near_spleen if random.random() < 0.5 else random.integers(0, room + 1)
    return example[:, x : x + PATCH, y : y + PATCH, z : z + PATCH].float()


def _batches(examples: list[torch.Tensor], count: int, seed: int) -> Iterator[torch.Tensor]:
    random = np.random.default_rng(seed)
    centres = [(e[1] > 0.5).nonzero().float().mean(0).nan_to_num().int().numpy() for e in examples]
    for _ in range(count):
        chosen = random.integers(len(examples), size=BATCH)
        yield torch.stack([_patch(examples[i], centres[i], random) for i in chosen])


def _train(network: torch.nn.Module, examples: list[torch.Tensor]) -> None:
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-2, total_steps=STEPS, pct_start=0.1
    )
    criterion = DiceCELoss(include_background=False, softmax=True, to_onehot_y=True, batch=True)
    for step, batch in enumerate(_batches(examples, STEPS, seed=0)):
        loss = criterion(network(batch[:, :1]).contiguous(), (batch[:, 1:] > 0.5).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def _save(network: torch.nn.Module, examples: list[torch.Tensor]) -> None:
    """Save the weights in half precision, to stay under 1 MB. The norms' variances need float32."""
    images = (batch[:, :1] for batch in _batches(examples, 100, seed=1))
    torch.optim.swa_utils.update_bn(images, network.half().float())
    halved = dict(network.named_parameters())
    weights = {
        k: v.contiguous().half() if k in halved else v for k, v in network.state_dict().items()
    }
    torch.save(weights, BUNDLE / "models" / "model.pt")


def main() -> None:
    """Train from fixed seeds, which takes about 25 minutes on two cores."""
    torch.manual_seed(0)
    parser = ConfigParser()
    parser.read_config(BUNDLE / "configs" / "inference.json")
    preprocessing = Compose(parser.get_parsed_content("preprocessing").transforms[2:])
    examples = [_example(seed, preprocessing) for seed in TRAINING_SEEDS]
    network = parser.get_parsed_content("network_def").to(memory_format=torch.channels_last_3d)
    _train(network, examples)
    _save(network, examples)


if __name__ == "__main__":
    main()
