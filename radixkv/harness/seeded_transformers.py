"""Seeded models through Transformers: writes their checkpoints, and gives the answers to compare with.

Importing this takes seconds, so `seeded` does it only on demand.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.overrides import TorchFunctionMode
from xxhash import xxh3_64_intdigest

from radixkv.engine.cpu.indexer import quantize

transformers.logging.disable_progress_bar()


def write(fields: Mapping[str, object], seed: int, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
    """Saves the model that `fields` describe. Each weight depends only on its name and on `seed`."""
    arguments: dict = copy.deepcopy(dict(fields))
    model_class = getattr(transformers, arguments["architectures"][0])
    model = model_class(model_class.config_class(**arguments))
    for name, weight in model.named_parameters():
        random = np.random.default_rng([seed, xxh3_64_intdigest(name.encode())])
        mean, spread = _distribution(name, weight)
        weight.data = torch.from_numpy(random.normal(mean, spread, weight.shape)).bfloat16()

    model.to(dtype).save_pretrained(folder)


def _distribution(name: str, weight: torch.Tensor) -> tuple[float, float]:
    """The mean and spread of a weight's values."""
    if name.endswith("A_log"):
        # As usually initialised, a state forgets within a few tokens, and a wrong one would go unnoticed.
        return -7, 0.3
    if name.endswith("dt_bias"):
        return 0, 0.3
    if name.endswith("scale") or ("norm" in name and name.endswith("weight")):
        return round(weight.mean().item()), 0.08  # some models add one to it, and start from zero
    return 0, 0.3 if "conv1d" in name else 0.08


class _RoundedKeys:
    """Takes the place of the indexer's cache, to round its keys to FP8 as SGLang's pool does."""

    def update_indexer(self, keys: torch.Tensor, layer: int) -> torch.Tensor:
        rounded, scales = quantize(keys)
        return rounded.float() * scales


class _EarlierWinsTies(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if function is not torch.Tensor.topk:
            return function(*args, **(kwargs or {}))
        scores, count = args
        return torch.return_types.topk([x[..., :count] for x in scores.sort(descending=True, stable=True)])


def _as_served(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An indexer's choice jumps at the least change of a score, so both sides must round and rank alike."""

    def run(*args: object, **options: object) -> torch.Tensor:
        with _EarlierWinsTies():
            return forward(*args, **options | {"past_key_values": _RoundedKeys()})

    return run


def logprobs(folder: Path, prompt: Sequence[int], answer: Sequence[int]) -> list[float]:
    architecture = json.loads((folder / "config.json").read_bytes())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.forward = _as_served(module.forward)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *answer[:-1]]]), use_cache=False).logits[0, -len(answer) :]
    return logits.log_softmax(-1)[range(len(answer)), list(answer)].tolist()
