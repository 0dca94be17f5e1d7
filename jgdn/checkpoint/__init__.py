"""From a model's name to its parameters on the devices.

`locate` finds the folder and `settings` reads its JSON. `layout` lists the parameters that the model needs;
`huggingface` or `converted` says where on disk each one lies, as a `stored.Matrix`; `stream` sends them to the devices.
"""

from jgdn.checkpoint.checkpoint import Checkpoint
from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.opening import open_checkpoint

__all__ = ["Checkpoint", "CheckpointError", "open_checkpoint"]
