"""An engine's LoRA adapters: the room that it keeps for them, and those that are loaded, by name."""

import threading

from jgdn.checkpoint import Checkpoint, CheckpointError
from jgdn.checkpoint.adapter import Adapter, all_targets, chosen_targets
from jgdn.checkpoint.errors import first_few
from jgdn.common.sizes import BLOCK
from jgdn.device.adapters import arranged
from jgdn.device.programs import Shapes
from jgdn.engine.options import Options
from jgdn.errors import RequestError, refusal
from jgdn.model.adapter_slots import AdapterSlots, slot_columns, takes_adapters
from jgdn.schedule.adapters import LoadedAdapter

MAX_NAME = 256  # characters


class Adapters:
    """Safe to share between threads. Nothing here touches the device: the scheduler brings an adapter there."""

    def __init__(self, checkpoint: Checkpoint, model: str, options: Options) -> None:
        """Reads those that the options name, so that a bad one is refused before the weights are loaded."""
        self._checkpoint, self._model, self._options = checkpoint, model, options
        self._lock = threading.Lock()
        self.loaded: dict[str, LoadedAdapter] = {}
        self._first = {_checked(name): (path, self._read(path)) for name, path in (options.lora_modules or {}).items()}
        self.slots = self._planned() if options.enable_lora or self._first else AdapterSlots()
        for path, adapter in self._first.values():
            self._check_room(path, adapter)

    def start(self, shapes: Shapes) -> None:
        self._params = shapes.params
        for name in list(self._first):
            self.loaded[name] = self._arranged(*self._first.pop(name))

    def load(self, name: str, path: str, inplace: bool) -> None:
        if not self.slots.count:
            raise RequestError("The engine has no room for adapters. Start it with enable_lora.")
        with self._lock:
            if _checked(name) in self.loaded and not inplace:
                raise RequestError(f"The adapter {name!r} is loaded already. load_inplace replaces it.", "lora_name")
            self._check_room(path, adapter := self._read(path))
            self.loaded[name] = self._arranged(path, adapter)

    def unload(self, name: str) -> None:
        if self.loaded.pop(name, None) is None:
            raise RequestError(f"No adapter {name[:MAX_NAME]!r} is loaded.", "lora_name", "model_not_found")

    def _arranged(self, path: str, adapter: Adapter) -> LoadedAdapter:
        return LoadedAdapter(path, arranged(adapter, self._params, self.slots.rank))

    def _read(self, path: str) -> Adapter:
        adapter = Adapter.read(path, self._checkpoint, self._model)
        if names := [target.name for target in adapter.targets if not takes_adapters(target.parameter)]:
            raise CheckpointError(
                f"{path} changes matrices outside the layers' mixers and MLPs, so it can be served only merged into "
                f"its base: {first_few(names)}"
            )
        rank, name = max((factors.a.shape[-2], name) for name, factors in adapter.factors.items())
        if rank > self._options.max_lora_rank:
            raise CheckpointError(
                f"{path} has rank {rank} in {name}, and max_lora_rank is {self._options.max_lora_rank}."
            )
        return adapter

    def _planned(self) -> AdapterSlots:
        options, rank = self._options, slot_columns(self._options.max_lora_rank)
        available = {name: t for name, t in all_targets(self._checkpoint).items() if takes_adapters(t.parameter)}
        targets = chosen_targets(available, options.lora_target_modules or "all-linear")
        if not options.lora_target_modules:
            targets += [target for _, adapter in self._first.values() for target in adapter.targets]
        parameters = tuple(dict.fromkeys(target.parameter for target in targets))
        return AdapterSlots(options.max_loras or max(1, BLOCK // rank), rank, parameters)

    def _check_room(self, path: str, adapter: Adapter) -> None:
        paths = {parameter.path for parameter in self.slots.parameters}
        if names := [target.name for target in adapter.targets if target.parameter.path not in paths]:
            raise CheckpointError(
                f"{path} changes matrices that the engine keeps no room for. Start it with this adapter in "
                f"lora_modules and without lora_target_modules, or add these to that: {first_few(names)}"
            )


def _checked(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise refusal("lora_name", f"from 1 to {MAX_NAME} printable characters", name)
    return name
