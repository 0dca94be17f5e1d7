"""Finding a model's folder by its name, and downloading it from the hub."""

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from jgdn.checkpoint.converted import MANIFEST, PARAMS
from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.formats.config import SETTINGS_FILES
from jgdn.checkpoint.safetensors import INDEX, is_mtp, read_index
from jgdn.common.tokenizer_files import TOKENIZER_FILES

DEMO = Path(__file__).parent.parent / "demo"

# Everything but the weights that the engine reads, or that a converted copy should keep. No code, no pickles.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    *TOKENIZER_FILES,
    "LICENSE*",
    *SETTINGS_FILES,
)


def locate(model: str | os.PathLike[str], revision: str | None = None) -> tuple[Path, str | None]:
    """The folder, and the hub id if it has one. Of a hub model, only the small files are downloaded here."""
    if model == "demo":
        return DEMO, None
    name = os.fspath(model)
    if not name.strip():
        raise CheckpointError('The model\'s name is empty. Give a folder, a hub id or "demo".')
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if (path / "refs" / "main").is_file():  # a model's folder in the hub cache
            reference = path / "refs" / (revision or "main")
            return path / "snapshots" / (reference.read_text().strip() if reference.is_file() else str(revision)), None
        return path, None
    if os.path.exists(path):
        if path.suffix == ".gguf":
            raise CheckpointError(f"{path} is a GGUF file, which jgdn does not read. Use the safetensors release.")
        raise CheckpointError(f"{path} is a file. Give the folder that holds the model.")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*/?", name):
        raise CheckpointError(f'There is no folder {path}. A model is a folder, a hub id (owner/name) or "demo".')
    repo = name.rstrip("/")
    failure = f"There is no folder {repo}, and the hub did not give it"
    return _download(repo, revision, [*SMALL_FILES, INDEX, MANIFEST], failure), repo


def copy_small_files(folder: Path, destination: Path, without: Collection[str] = ()) -> None:
    """Copies a checkpoint's configs, tokenizer and licence, each to its own place in `destination`."""
    patterns = [pattern for pattern in SMALL_FILES if pattern not in without]
    for file in {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}:
        (copy := destination / file.relative_to(folder)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def download_weights(folder: Path, repo: str, revision: str | None = None, *, only_mtp: bool = False) -> None:
    """Adds the weights to the snapshot that `locate` began."""
    patterns = ["*mtp*.safetensors", f"{PARAMS}/mtp.*" if only_mtp else f"{PARAMS}/*"]
    if index := read_index(folder):
        patterns += sorted({file for name, file in index.items() if is_mtp(name) or not only_mtp})
    else:
        patterns.append("*.safetensors")
    # Naming the commit would be surer, but the hub's client then asks the network even in offline mode.
    if _download(repo, revision, patterns, f"Downloading {repo} failed") != folder:
        raise CheckpointError(f"{repo} changed on the hub while it was being downloaded. Try again.")


def _download(repo: str, revision: str | None, patterns: list[str], failure: str) -> Path:
    import huggingface_hub  # slow to import, and a folder has no need of it

    try:
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        # Offline, with only some files cached. If one that matters is absent, it is named later.
        if partial := getattr(error, "snapshot_path", None):
            return Path(partial)
        raise CheckpointError(f"{failure}: {' '.join(str(error).split()) or type(error).__name__}") from error
