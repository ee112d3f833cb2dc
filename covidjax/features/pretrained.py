"""Files of pretrained weights, on the hub or on disk."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path

import safetensors.numpy

from covidjax.backbones import BACKBONES, Backbone
from covidjax.backbones.backbone import Tensors
from covidjax.backbones.conversion import convert_weights
from covidjax.backbones.initialization import Variables
from covidjax.errors import InputError
from covidjax.storage.cache import hash_file

WEIGHTS_FILE = "model.safetensors"
MAX_HUB_TIMEOUT_SECONDS = 86_400
SHARD_INDEX_FILE = "model.safetensors.index.json"  # maps each tensor's name to its shard
SHARD_SUFFIX_PATTERN = re.compile(r"-\d+-of-\d+\.safetensors$")
FILE_SUFFIXES = (".safetensors", ".onnx", ".json")
# The SHA-256 of the weights file at each commit that a backbone pins.
PINNED_CHECKSUMS = {
    "342f2588bb2ea79d793d0712c9be16ec6ae0149a": (  # timm/convnext_tiny.fb_in22k
        "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b"
    ),
    "ed25f3a31f01632728cabb09d1542f84ab7b0056": (  # facebook/dinov2-small
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
    ),
    "5afa12513b048c79b9147a5d210e9bdc50035481": (  # timm/mobilenetv2_100.ra_in1k
        "55ea4fb3a96010b933710ebf44fc965b070d5cd054d3f35e44f2d1320b4a714e"
    ),
    "491b427b45c94c7fb0e78b5474cc919aff584bbf": (  # timm/resnet18.a1_in1k
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"
    ),
}


@dataclasses.dataclass(frozen=True)
class WeightsFile:
    """A local weights file or shard index and, if it is from the hub, its model and commit."""

    path: Path
    hub_name: str | None = None
    revision: str | None = None

    def fetch_sibling_file(self, file_name: str) -> Path:
        if self.hub_name:
            return _download_file(self.hub_name, self.revision, file_name)
        return self.path.with_name(file_name)

    def list_tensor_names(self) -> list[str]:
        if _is_onnx(self.path):
            return list(_read_onnx_tensors(self.path))
        names = []
        for shard in _list_shards(self.path):
            with _wrap_read_errors(shard), safetensors.safe_open(shard, "numpy") as tensors:
                names += tensors.keys()
        return names


def is_hub_name(source: str | Path) -> bool:
    """Return True for ``owner/model[@revision]``, unless ``owner`` is a local directory."""
    path = Path(source)
    has_hub_syntax = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", path.as_posix())
    return bool(has_hub_syntax) and path.suffix not in FILE_SUFFIXES and not path.parent.exists()


def find_weights(source: str | Path) -> WeightsFile:
    """Resolve a path or a hub name to a local weights file."""
    if is_hub_name(source):
        hub_name, _, revision = Path(source).as_posix().partition("@")
        return download_weights(hub_name, revision or None)
    path = Path(source).expanduser()
    if path.is_dir():
        is_sharded = (path / SHARD_INDEX_FILE).exists() and not (path / WEIGHTS_FILE).exists()
        return WeightsFile(path / (SHARD_INDEX_FILE if is_sharded else WEIGHTS_FILE))
    # The name of one shard stands for all.
    return WeightsFile(Path(SHARD_SUFFIX_PATTERN.sub(".safetensors.index.json", str(path))))


def download_weights(hub_name: str, revision: str | None = None) -> WeightsFile:
    """Return a hub model's weights, by default at the commit that a backbone pins, if any."""
    sources = (backbone.pretrained for backbone in BACKBONES.values() if backbone.pretrained)
    pinned = {source.hub_name: source.revision for source in sources}
    path = _download_file(
        hub_name, revision or pinned.get(hub_name), WEIGHTS_FILE, SHARD_INDEX_FILE
    )
    commit = path.parent.name  # the hub's cache names a snapshot's directory by its commit
    weights = WeightsFile(path, hub_name, commit)
    for shard in _list_shards(path):
        weights.fetch_sibling_file(shard.name)
    return weights


def _download_file(hub_name: str, revision: str | None, *file_names: str) -> Path:
    """Return the first of ``file_names`` in the hub's local cache, or else the first on the hub."""
    import huggingface_hub
    from huggingface_hub import constants
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # Hub mirrors set HF_HUB_ETAG_TIMEOUT to decades, which overflows in the HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    try:
        for file_name in file_names:
            cached = huggingface_hub.try_to_load_from_cache(hub_name, file_name, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
        for file_name in file_names[:-1]:
            with contextlib.suppress(RemoteEntryNotFoundError):
                return Path(huggingface_hub.hf_hub_download(hub_name, file_name, revision=revision))
        return Path(huggingface_hub.hf_hub_download(hub_name, file_names[-1], revision=revision))
    except Exception as error:  # the hub's client raises many unrelated types
        raise InputError(
            f"Could not download the weights {hub_name} ({type(error).__name__}). Put the files "
            f"of https://huggingface.co/{hub_name} in a directory and pass it as `weights`, once "
            "for each network; or use `method='blcov'`, which needs none."
        ) from error


def configure_backbone(backbone: Backbone, weights: WeightsFile) -> Backbone:
    """Apply the settings files beside a user's weights, if the backbone reads any."""
    pretrained = backbone.pretrained
    if not (pretrained and pretrained.configure_backbone):
        return backbone
    files = [weights.fetch_sibling_file(file_name) for file_name in pretrained.settings_files]
    try:
        return pretrained.configure_backbone(
            backbone, *(json.loads(file.read_bytes()) for file in files)
        )
    except InputError:
        raise
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{backbone.name} needs complete {' and '.join(pretrained.settings_files)} beside "
            f"{weights.path} ({type(error).__name__}: {error})."
        ) from error


def load_weights(backbone: Backbone, path: Path) -> Variables:
    """Read a safetensors file, an index of shards or an ONNX file as the backbone's variables."""
    if _is_onnx(path):
        return convert_weights(backbone, _read_onnx_tensors(path))
    tensors: Tensors = {}
    for shard in _list_shards(path):
        with _wrap_read_errors(shard):
            _verify_download(shard)
            tensors |= safetensors.numpy.load_file(shard)
    return convert_weights(backbone, tensors)


def _list_shards(path: Path) -> list[Path]:
    """Return the safetensors files that the index ``path`` names, or else ``path`` itself."""
    if path.suffix.lower() != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.with_name(name) for name in sorted(names)]  # rejects other directories
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} as an index of shards ({type(error).__name__}: {error}). "
            f"Pass the directory with {SHARD_INDEX_FILE} and all its shards as `weights`."
        ) from error


def _verify_download(path: Path) -> None:
    """Check a file in the hub's cache against its checksum. The hub's client checks only sizes."""
    # The cache's layout is snapshots/COMMIT/FILE, which links to blobs/SHA-256.
    blob = path.readlink() if path.is_symlink() else path
    is_blob = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    expected = PINNED_CHECKSUMS.get(path.parent.name) if path.name == WEIGHTS_FILE else None
    expected = expected or (blob.name if is_blob else None)
    if expected and (actual := hash_file(path)) != expected:
        raise InputError(
            f"The downloaded weights {path} have the SHA-256 checksum {actual}, expected "
            f"{expected}. Delete {path.resolve()} to download them again."
        )


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


@contextlib.contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} as a safetensors file: {error}. "
            "Check `weights`, or download the file again."
        ) from error


def _read_onnx_tensors(path: Path) -> Tensors:
    """Name the tensors ``layer1.weight`` and so on, in order, as exporters' own names differ."""
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        raise InputError(f"Reading {path} needs the onnx extra: pip install '.[onnx]'") from None
    try:
        graph = onnx.load(path, load_external_data=False).graph
    except (OSError, DecodeError) as error:
        raise InputError(
            f"Cannot read {path} as an ONNX file: {error}. "
            "Check `weights`, or download the file again."
        ) from error
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    if not layers or any(set(node.input[1:]) - set(initializers) for node in layers):
        raise InputError(
            f"{path} does not store float weights for its Conv and Gemm nodes. "
            "Use a model that is not quantized."
        )
    return {
        f"layer{number}.{leaf}": onnx.numpy_helper.to_array(initializers[name])
        for number, node in enumerate(layers, start=1)
        for leaf, name in zip(("weight", "bias"), node.input[1:], strict=False)
    }
