"""Checkpoints: from a model's name to its parameters on the devices.

`locate` finds the folder and `settings` reads its JSON. For each `Parameter` that the model describes, `huggingface` or
`converted` finds its rows on disk, as a `stored.Matrix`. `stream` sends them to the devices.
"""

from jgdn.checkpoint.checkpoint import Checkpoint
from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.opening import open_checkpoint

__all__ = ["Checkpoint", "CheckpointError", "open_checkpoint"]
