"""Download of weights from Hugging Face into one GGUF file in the user's cache."""

import logging
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import httpx2
from filelock import FileLock
from huggingface_hub import HfApi, RepoFile, cached_assets_path, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from engine.language.errors import UsageError
lazy from engine.models.local.gguf_converter import GgufConverter

logger = logging.getLogger("engine")
_PREFERRED_QUANTIZATIONS = ("Q4_K_M", "Q8_0")  # in order of preference
_CONVERTED_QUANTIZATION = "Q8_0"
_CONVERTED_SIZE_RATIO = 0.54  # of Q8_0, the largest output, to 16-bit weights
# For a checkpoint, a repository with the same weights as GGUF, which is a smaller download and needs no conversion.
_GGUF_REPOSITORIES = frozendict({"HuggingFaceTB/SmolLM3-3B": "ggml-org/SmolLM3-3B-GGUF"})


def fetch_weights(source: str) -> Path:
    """Return the path of the cached GGUF file for `source`: `ORG/REPO`, with `/FILE.gguf` or `:QUANTIZATION`.

    The file is created atomically on first use; later calls need no network. Raises `UsageError` if the download
    fails, the disk is too full, or the repository has no usable weights.
    """
    location, _, quantization = source.partition(":")
    organization, name, *remainder = location.split("/", 2)
    filename = remainder[0] if remainder else None
    stem = f"{name}-{quantization.upper()}" if quantization else name
    cache_path = cached_assets_path("engine", organization, name) / (filename or f"{stem}.gguf").replace("/", "--")
    if not cache_path.exists():
        with FileLock(f"{cache_path}.lock"):
            if not cache_path.exists():  # another process may have created it while this one waited for the lock
                _populate_cache(f"{organization}/{name}", filename, quantization.upper(), cache_path)
    return cache_path


def _populate_cache(repository: str, filename: str | None, quantization: str, cache_path: Path) -> None:
    # This directory survives an interruption, so that completed downloads are not repeated.
    staging_directory = cache_path.with_suffix(".partial")
    try:
        if filename:
            path = _HubRepository(repository, staging_directory).download_weights([filename])[0]
        else:
            hub = _open_gguf_repository(repository, quantization, staging_directory)
            path = _download_or_convert(hub or _HubRepository(repository, staging_directory), quantization)
        path.replace(cache_path)
    except (HfHubHTTPError, httpx2.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"cannot download {repository} from Hugging Face: {reason}. Check the name and the connection,"
            " or specify a file, as in `local:./model.gguf`"
        ) from None
    shutil.rmtree(staging_directory, ignore_errors=True)


class _HubRepository:
    """A repository's file sizes, and downloads from it into `directory`."""

    def __init__(self, name: str, directory: Path) -> None:
        self.name = name
        self.directory = directory
        entries = HfApi().list_repo_tree(name, recursive=True)
        self.file_sizes: Mapping[str, int] = {
            entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)
        }
        self.gguf_filenames = [path for path in self.file_sizes if path.endswith(".gguf") and "mmproj" not in path]

    def download_file(self, filename: str) -> Path:
        return Path(hf_hub_download(self.name, filename, local_dir=self.directory))

    def download_weights(self, filenames: Collection[str], output_size_ratio: float = 0) -> list[Path]:
        """Download `filenames`, if there is space for them and for an output of this relative size."""
        sizes = {name: self.file_sizes.get(name, 0) for name in filenames}
        download_size = sum(size for name, size in sizes.items() if not (self.directory / name).exists())
        required_size = download_size + sum(sizes.values()) * output_size_ratio
        if required_size > (free_size := shutil.disk_usage(self.directory.parent).free):
            raise UsageError(
                f"{self.name} needs {required_size / 1e9:.1f} GB in {self.directory.parent}, but only"
                f" {free_size / 1e9:.1f} GB is free; free some space, or set HF_HOME to another disk"
            )
        if download_size:
            logger.warning(
                "downloading %s (%.1f GB, once) to %s", self.name, download_size / 1e9, self.directory.parent
            )
        return [self.download_file(name) for name in filenames]


def _open_gguf_repository(checkpoint: str, quantization: str, directory: Path) -> _HubRepository | None:
    """Return the GGUF repository for `checkpoint`, unless the hub or its mirror lacks it in that quantization."""
    if checkpoint not in _GGUF_REPOSITORIES:
        return None
    try:
        hub = _HubRepository(_GGUF_REPOSITORIES[checkpoint], directory)
    except HfHubHTTPError:
        return None
    return hub if _find_gguf_file(hub.gguf_filenames, quantization) else None


def _download_or_convert(hub: _HubRepository, quantization: str) -> Path:
    if filenames := hub.gguf_filenames:
        if not (filename := _find_gguf_file(filenames, quantization)):
            example = f"`local:{hub.name}/{filenames[0]}`"
            raise UsageError(f"{hub.name} has {len(filenames)} GGUF files: select one, as in {example}")
        return hub.download_weights([filename])[0]
    converter = GgufConverter(hub.name, hub.file_sizes, hub.download_file, quantization or _CONVERTED_QUANTIZATION)
    shard_names = [name for name in hub.file_sizes if name.startswith("model") and name.endswith(".safetensors")]
    shards = hub.download_weights(shard_names, _CONVERTED_SIZE_RATIO)
    return converter.convert_shards(shards, hub.directory / "converted.gguf")


def _find_gguf_file(filenames: list[str], quantization: str) -> str | None:
    for candidate in [quantization] if quantization else _PREFERRED_QUANTIZATIONS:
        for name in filenames:
            if name.upper().endswith(f"{candidate}.GGUF"):
                return name
    return filenames[0] if len(filenames) == 1 and not quantization else None
