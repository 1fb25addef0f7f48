"""`shoal serve` as a process, and the clients of its tests."""

import http.client
import json
import re
import socket
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from support.machines import SHOAL
from support.onnx_models import parse


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        self.address = self.announced(r"https?://(.*)")
        self.port = int(self.address.rpartition(":")[2])

    def announced(self, pattern):
        found = re.search(pattern, self.process.stdout.readline())
        assert found, self.log.read_text()
        return found[1]

    def client(self, **options):
        return triton.InferenceServerClient(self.address, **options)

    def ask(self, path, body=None, **headers):
        """POST if there is a body. A dict is sent as JSON."""
        body = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
        with closing(http.client.HTTPConnection(self.address, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def begin(self, path, body, length=None):
        """A socket on which this much of a request has been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}"
        connection.sendall(f"{head}\r\n\r\n".encode() + body)
        return connection

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.ask("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def finish(connection):
    """The reply to what `begin` sent."""
    with connection, closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


@contextmanager
def serving(host, *arguments):
    """It must stop in good order, and have logged no exception."""
    log = host.scratch / "serve.log"
    command = (*SHOAL, "serve", "--port", 0, *arguments)
    with log.open("w") as file, host.start(*command, stderr=file, process_group=0) as process:
        try:
            yield Server(process, log)
            process.terminate()
            assert process.wait(120) == 0, log.read_text()
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()


def save_model(path, body, inputs, outputs="y", **options):
    Path(path).write_bytes(parse(body, inputs, outputs, **options).SerializeToString())
    return path


def infer(client, model, inputs, binary=True, outputs=None, **options):
    """Through Triton's own client."""
    tensors = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in inputs.items()
    ]
    wanted = outputs and [triton.InferRequestedOutput(name, binary) for name in outputs]
    result = client.infer(model, tensors, outputs=wanted, **options)
    names = [output["name"] for output in result.get_response()["outputs"]]
    return {name: result.as_numpy(name) for name in names}


def request_for(x, **parameters):
    """The JSON body for a model whose one input is `x`."""
    x = np.asarray(x, np.float32)
    input = {"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.ravel().tolist()}
    return json.dumps({"inputs": [input], "parameters": parameters}).encode()
