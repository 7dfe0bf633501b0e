"""Real models whose output layer is fitted so that one prompt gets a chosen reply, one byte per token."""

import tempfile
from pathlib import Path

import numpy as np

from tests.support.stages import Model, all_logits
from tests.support.tiny_checkpoints import write_checkpoint
from tests.support.tiny_models import END_OF_TURN, VOCABULARY, prompt_tokens, write_gguf


def _write(path, output):
    if path.suffix == ".gguf":
        return write_gguf(path, "llama", edit=lambda tensors: tensors.update({"output.weight": output}))
    return write_checkpoint(path, edit=lambda tensors: tensors.update({"lm_head.weight": output}))


def write_scripted(path, prompt, reply):
    """A path that ends in .gguf gets a GGUF file, and any other a checkpoint to import as F16."""
    wanted = [*reply.encode(), END_OF_TURN]
    with tempfile.TemporaryDirectory() as scratch:
        probe = _write(Path(scratch) / path.name, np.eye(VOCABULARY, 128, dtype=np.float32))
        with Model(probe, Path(scratch) / "store", "F16").split() as stage:
            hidden = all_logits(stage, prompt_tokens(prompt) + wanted[:-1])[-len(wanted) :, :128]
    return _write(path, 20 * np.eye(VOCABULARY)[wanted].T @ np.linalg.pinv(hidden).T)
