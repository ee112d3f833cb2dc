"""The baseline of ``covidjax serve``: FastAPI around ONNX Runtime, without covidjax.

python onnx_server.py MODEL.onnx THREADS_PER_REQUEST
"""

import os
import socket
import sys
import threading
from typing import Any

import cv2
import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, UploadFile


def create_app(model_file: str, thread_count: int) -> FastAPI:
    """Return an app that runs as many requests at once as fit the cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(model_file, options, providers=["CPUExecutionProvider"])
    semaphore = threading.Semaphore((os.cpu_count() or 1) // thread_count)
    app = FastAPI()

    def classify_file(file: UploadFile) -> dict[str, Any]:
        pixels = cv2.imdecode(np.frombuffer(file.file.read(), np.uint8), cv2.IMREAD_ANYDEPTH)
        assert pixels is not None
        image = pixels.astype(np.float32)
        cv2.normalize(image, image, 0, 1, cv2.NORM_MINMAX)
        with semaphore:
            [probabilities] = session.run(["probabilities"], {"image": image})
        return {"name": file.filename, "probabilities": dict(enumerate(probabilities.tolist()))}

    @app.post("/v1/predict")
    def predict_files(files: list[UploadFile]) -> dict[str, Any]:
        return {"predictions": list(map(classify_file, files))}

    return app


if __name__ == "__main__":
    config = uvicorn.Config(create_app(sys.argv[1], int(sys.argv[2])), log_level="warning")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"Ready at http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
        uvicorn.Server(config).run([listener])
