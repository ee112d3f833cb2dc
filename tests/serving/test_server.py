"""``covidjax serve`` as a process on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from serving_helpers import post_files, read_files, wait_for_scores

import covidjax
from covidjax.serving.server import open_socket
from experiments.benchmark import serving

TOKEN = "0123456789abcdef"
UNFINISHED_REQUEST = (
    f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 100\r\n"
    "Expect: 100-continue\r\n\r\n"
)


@pytest.fixture(scope="module")
def model_directory(radiomics_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served") / "model"
    radiomics_model.save(directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGINT"])
def test_signal_stops_the_server_and_deletes_uploads(
    model_directory, phantoms, tmp_path, signal_name
):
    image = min(phantoms.parent.glob("COVID/*"))
    command = [sys.executable, "-m", "covidjax", "serve", model_directory, image, "--port", "0"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "COVIDJAX_TOKEN": TOKEN}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **streams) as process:
        try:
            [url] = re.findall(r"^Ready at (http://127.0.0.1:\d+/) ", process.stdout.readline())
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                assert client.get("/v1/model").status_code == 401
                client.headers["Authorization"] = f"Bearer {TOKEN}"
                header = (
                    b"NDims = 2\nDimSize = 9 9\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
                )
                suffixes = ("mha", "nrrd", "nii", "dcm", "tif", "npy", "png", "zip")
                post_files(client, [(f"Jane-Doe.{s}", header) for s in suffixes], "/v1/cases")
                listed, *damaged = wait_for_scores(client)
                assert listed["prediction"]
                assert len(damaged) == len(suffixes)
                # These are still being scored when the signal arrives.
                post_files(client, read_files(phantoms.parent.glob("*/*.png")), "/v1/cases")
            assert list(tmp_path.rglob("Jane-Doe.png"))
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60) as connection:
                connection.sendall(UNFINISHED_REQUEST.encode())
                assert b"100 Continue" in connection.recv(1024)
                process.send_signal(getattr(signal, signal_name))
                output = "".join(process.communicate(timeout=60))
                assert b" 503 " in connection.recv(1024)
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())
    assert "Jane-Doe" not in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_load_script_detects_a_wrong_answer(model_directory, phantoms, monkeypatch):
    monkeypatch.setattr(serving, "WARM_UP_SECONDS", 0)
    samples = serving.prepare_samples(model_directory, phantoms)
    wrong_samples = [serving.Sample(samples[0].content, samples[0].probabilities + 0.002)]
    with serving.start_server(serving.list_arguments(model_directory)) as server:
        assert serving.run_load(server, samples, 1e-3, client_count=8, seconds=1).request_count >= 8
        with pytest.raises(RuntimeError, match="The probabilities must be"):
            serving.run_load(server, wrong_samples, 1e-3, client_count=1, seconds=0)


def test_port_in_use_is_an_input_error():
    with (
        open_socket("127.0.0.1", 0) as listener,
        pytest.raises(covidjax.InputError, match="Cannot listen"),
    ):
        open_socket(*listener.getsockname())
