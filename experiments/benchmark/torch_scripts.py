"""PyTorch equivalents of covidjax commands, run as subprocesses. Nothing here imports covidjax."""

import csv
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from experiments.benchmark.torch_networks import Dinov2, ResNet18, convert_images_to_rgb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INFERENCE_BATCH_SIZE = 4
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def read_images(files: list[Path]) -> torch.Tensor:
    """Return the normalized images, shape (len(files), 3, 224, 224)."""
    images = [
        Image.open(file).convert("L").resize((224, 224), Image.Resampling.BOX) for file in files
    ]
    return (
        convert_images_to_rgb(torch.from_numpy(np.array(images)) / 255) - IMAGENET_MEAN
    ) / IMAGENET_STD


def read_csv_rows(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))


def load_pretrained_resnet(weights_file: Path, class_count: int) -> nn.Module:
    """Return ResNet-18 with ImageNet weights and a new, randomly initialized last layer."""
    with torch.device("meta"):  # skips initializing weights that the checkpoint replaces
        network = ResNet18(class_count=1000)
    network.load_state_dict(load_file(weights_file), assign=True)
    network.fc = nn.Linear(512, class_count)
    return network.to(DEVICE, memory_format=torch.channels_last)


def predict_images(weights_file: Path, image_directory: Path) -> None:
    """Print a CSV row for each PNG in ``image_directory``: its path and its first class score."""
    files = sorted(image_directory.glob("*.png"))
    network = load_pretrained_resnet(weights_file, class_count=2).eval()
    batches = [read_images(files[:INFERENCE_BATCH_SIZE])]
    if len(files) > INFERENCE_BATCH_SIZE:
        network = torch.jit.freeze(torch.jit.trace(network, batches[0].to(DEVICE)))
        worker_count = (os.cpu_count() or 1) // 2
        batches = DataLoader(
            files, INFERENCE_BATCH_SIZE, num_workers=worker_count, collate_fn=read_images
        )
    with torch.inference_mode():
        class_scores = torch.cat([network(batch.to(DEVICE)).softmax(dim=1) for batch in batches])
    csv.writer(sys.stdout).writerows(zip(files, class_scores[:, 0].tolist(), strict=True))


def cross_validate_svm(manifest: Path) -> None:
    """Print an SVM's accuracy in five folds by patient.

    Its features are activation statistics of ResNet-18 and DINOv2, with random weights.
    """
    from joblib import cpu_count
    from sklearn.model_selection import GroupKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    rows = read_csv_rows(manifest)
    files = [manifest.parent / row["path"] for row in rows]
    resnet = ResNet18().to(DEVICE).eval()
    dinov2 = Dinov2().to(DEVICE).eval()
    torch.backends.cudnn.allow_tf32 = False
    worker_count = min(cpu_count(), 8)
    feature_batches = []
    with torch.inference_mode():
        for batch in DataLoader(files, 64, num_workers=worker_count, collate_fn=read_images):
            images = batch.to(DEVICE)
            moments = list(torch.std_mean(dinov2.blocks[:6](dinov2.embed_patches(images)), dim=1))
            feature_maps = resnet.pool(resnet.bn1(resnet.conv1(images)))
            for stage in (resnet.layer1, resnet.layer2, resnet.layer3):
                feature_maps = stage(feature_maps)
                moments += torch.std_mean(feature_maps, dim=(2, 3))
            feature_batches.append(torch.cat(moments, dim=1))
    features = torch.cat(feature_batches).cpu().numpy()
    labels = [row["label"] for row in rows]
    patients = [row["patient"] for row in rows]
    svm = make_pipeline(StandardScaler(), SVC())
    accuracies = cross_val_score(svm, features, labels, groups=patients, cv=GroupKFold(), n_jobs=-1)
    print(accuracies.mean())


SCRIPTS: dict[str, Callable[..., None]] = {
    "predict": predict_images,
    "cross-validate": cross_validate_svm,
}

if __name__ == "__main__":
    SCRIPTS[sys.argv[1]](*map(Path, sys.argv[2:]))
