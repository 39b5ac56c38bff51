"""A real S3 server, SeaweedFS, on loopback and with made-up keys."""

import contextlib
import secrets
import subprocess

import s3fs

from service.harness import eventually, free_port, need

KEY, SECRET = "made-up", "made-up-too"
BUCKET = "badbatch"


class Bucket:
    def __init__(self, folder):
        self._folder, port = folder, free_port()
        self._command = [need("weed"), "server", "-s3", f"-dir={folder}", f"-s3.port={port}"]
        self._command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        self._command += ["-s3.port.iceberg=0", "-volume.max=200", "-volume.minFreeSpace=0"]
        self._command += ["-master.volumeSizeLimitMB=1024", "-master.raftHashicorp"]
        ports = ["s3.port.grpc"]
        ports += [f"{x}.port{y}" for x in ("master", "volume", "filer") for y in ("", ".grpc")]
        self._command += [f"-{name}={free_port()}" for name in ports]
        self._command += [f"-{x}.localSocket={x}.sock" for x in ("s3", "filer")]
        endpoint = f"http://127.0.0.1:{port}"
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.files = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
        )
        self.start()

    def start(self):
        with (self._folder / "weed.log").open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self._folder, env=self.variables, stdout=log, stderr=log
            )
        eventually(self._takes_a_file)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def new_url(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def _takes_a_file(self):
        assert self.process.poll() is None, (self._folder / "weed.log").read_text()
        with contextlib.suppress(Exception):  # botocore and aiohttp each raise their own kinds
            self.files.makedirs(BUCKET, exist_ok=True)
            self.files.pipe_file(f"{BUCKET}/probe", b"ready")
            return True
