"""Made-up footage, a folder of it as a project, and a captioning endpoint on loopback."""

import base64
import io
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
from PIL import Image

from mm_assets.shards.dataset import Dataset
from tests.projects import Project, picture

RATE = 25


def shot(seed, frames=10, size=(96, 64), step=1):
    """The frames of a picture that slides. Each seed gives another."""
    wide = np.asarray(Image.open(io.BytesIO(picture(seed, (192, 64)))))
    crops = (Image.fromarray(wide[:, step * number :][:, :96]) for number in range(frames))
    return [np.asarray(crop.resize(size, Image.Resampling.BICUBIC)) for crop in crops]


def film(*shots, options=None, times=None):
    """An MP4 of these shots, each a list of frames or a seed. `times` are in 25ths of a second."""
    frames, file = [frame for each in shots for frame in (shot(each) if isinstance(each, int) else each)], io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        size = {"width": frames[0].shape[1], "height": frames[0].shape[0]}
        stream = container.add_stream("libx264", RATE, {"crf": "12"} | (options or {}), **size)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = number if times is None else int(times[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def saved(pixels, kind="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind, **options)
    return file.getvalue()


class Folder(Project):
    """Its source is a folder with no captions. Unless a column makes them, all rows get the same."""

    def __init__(self, tmp_path, files, task="diffusion", **settings):
        captions = {} if "caption" in settings.get("columns", {}) else {"captions": {"template": "footage"}}
        super().__init__(tmp_path / "p", task, rows=0, **captions | settings)
        self.set(source={"path": "media"})
        for name, content in files.items():
            self.put(name, content)

    def put(self, name, content):
        (self.folder / "media" / name).write_bytes(content)

    def remove(self, name):
        (self.folder / "media" / name).unlink()


def index_of(result):
    return sorted(Dataset(result.path).index().to_pylist(), key=lambda row: (row["key"], row["clip"]))


def clips_of(result):
    """Each sample's key, clip, first frame and number of frames."""
    return [(row["key"], row["clip"], round(row["start"] * RATE), row["num_frames"]) for row in index_of(result)]


def left_out(result):
    return [(clip["key"], clip["clip"], clip["reason"]) for clip in Dataset(result.path).rejected_clips().to_pylist()]


def copies_in(result):
    """For each row that is a duplicate, the key that its detail names."""
    rejects = (reject for reject in Dataset(result.path).rejects().to_pylist() if reject["reason"] == "duplicate")
    return {reject["key"]: reject["detail"].rpartition("a copy of ")[2].removesuffix(".") for reject in rejects}


class Endpoint(ThreadingHTTPServer):
    """Captions a request by its first picture's mean colour. `behave(number)` may give a status, `stall` or `drop`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.answered, self.behave = [], [], lambda number: None
        self.lock, self.closing, self.busy, self.most_busy = threading.Lock(), threading.Event(), 0, 0

    def column(self, **options):
        return {"use": "caption", "options": {"model": "org/served", "endpoint": self.url} | options}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            fault = server.behave(len(server.requests))
            server.requests.append(request | {"path": self.path, "authorization": self.headers["Authorization"]})
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        time.sleep(0.02)
        with server.lock:
            server.busy -= 1
        if fault == "stall":
            server.closing.wait(30)
        if fault in ("stall", "drop"):
            return
        jpeg = base64.b64decode(request["messages"][0]["content"][0]["image_url"]["url"].partition(",")[2])
        caption = f"Colours {np.asarray(Image.open(io.BytesIO(jpeg))).mean(axis=(0, 1)).round(1).tolist()}."
        choice = fault if isinstance(fault, dict) else {"message": {"content": caption}, "finish_reason": "stop"}
        # Some servers repeat the key that they refuse.
        body = {"error": f"no, {self.headers['Authorization']}"} if isinstance(fault, int) else {"choices": [choice]}
        server.answered += [] if fault else [caption]
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("Content-Length", str(len(content := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
