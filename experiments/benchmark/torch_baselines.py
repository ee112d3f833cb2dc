"""PyTorch and ONNX Runtime baselines, tuned for speed on the device that JAX uses."""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import onnxruntime
import torch
from torch import nn

from experiments.benchmark.timing import Implementation, Implementations
from experiments.benchmark.torch_networks import NETWORK_FACTORIES, convert_images_to_rgb

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
BATCH_SIZE = 4 if DEVICE == "cpu" else 64  # on a CPU, the feature maps must fit in the cache
MIN_BATCH_SIZES = {"dcnet": 16}  # amortizes reading the weights of large dense layers
torch.backends.cudnn.benchmark = True

BatchMapper = Callable[[Callable[[np.ndarray], object], list[np.ndarray]], Iterator[object]]


def make_inference_baselines(network_name: str, images: np.ndarray) -> Implementations:
    """Return baselines that run a network on ``images`` of shape (image_count, size, size).

    PyTorch runs channels-last: compiled on a GPU, and frozen on a CPU. ONNX Runtime runs only on
    a CPU.
    """
    torch.backends.cudnn.allow_tf32 = False  # as in covidjax's inference
    batch_size = max(BATCH_SIZE, MIN_BATCH_SIZES.get(network_name, 0))
    batches = torch.from_numpy(images).split(batch_size)
    network = NETWORK_FACTORIES[network_name]().eval()

    def run_pytorch() -> object:
        with torch.inference_mode():
            outputs = [
                optimized_network(convert_images_to_rgb(batch.to(DEVICE, non_blocking=True)))
                for batch in batches
            ]
            return torch.cat(outputs).cpu()

    if DEVICE != "cpu":
        batches = tuple(batch.pin_memory() for batch in batches)
        optimized_network = torch.compile(network.to(DEVICE, memory_format=torch.channels_last))
        return {"PyTorch": run_pytorch}
    example_batch = convert_images_to_rgb(batches[0])
    onnx_model = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # both tracers are deprecated
        torch.onnx.export(
            network, (example_batch.contiguous(),), onnx_model, input_names=["x"], dynamo=False
        )
        network = network.to(memory_format=torch.channels_last)
        optimized_network = torch.jit.freeze(torch.jit.trace(network, example_batch))
    numpy_batches = [convert_images_to_rgb(batch).contiguous().numpy() for batch in batches]
    return {"PyTorch": run_pytorch, **_make_onnx_baselines(onnx_model.getvalue(), numpy_batches)}


def _make_onnx_baselines(onnx_model: bytes, batches: list[np.ndarray]) -> Implementations:
    """Return ONNX Runtime with all cores on each NCHW batch, and with one batch per core."""
    pool = ThreadPoolExecutor(os.cpu_count())

    def make_baseline(thread_count: int, map_batches: BatchMapper) -> Implementation:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count  # 0 means all cores
        session = onnxruntime.InferenceSession(onnx_model, options, ["CPUExecutionProvider"])
        return lambda: list(map_batches(lambda batch: session.run(None, {"x": batch}), batches))

    return {
        "ONNX Runtime": make_baseline(thread_count=0, map_batches=map),
        "ONNX Runtime, a batch a core": make_baseline(thread_count=1, map_batches=pool.map),
    }


def make_training_baseline(
    network_name: str, images: np.ndarray, labels: np.ndarray
) -> Implementation:
    """Return a baseline that takes one AdamW step per batch, channels-last.

    On a GPU, the network is compiled and runs in bfloat16.

    Args:
        network_name: A key of ``NETWORK_FACTORIES``.
        images: Shape (steps, batch, size, size).
        labels: Class indices, shape (steps, batch).
    """
    network = NETWORK_FACTORIES[network_name]().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4, fused=True)
    forward = network if DEVICE == "cpu" else torch.compile(network)
    image_batches = torch.from_numpy(images).to(DEVICE)
    label_batches = torch.from_numpy(labels).to(DEVICE)

    def run_steps() -> float:
        for batch, targets in zip(image_batches, label_batches, strict=True):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE != "cpu"):
                loss = nn.functional.cross_entropy(forward(convert_images_to_rgb(batch)), targets)
            loss.backward()
            optimizer.step()
        return loss.item()

    return run_steps
