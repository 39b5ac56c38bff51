"""A copy of the project, as a fresh clone is, with Compose pointed at it."""

import json
import re
import secrets
import shutil
from pathlib import Path

from service.harness import compose_command

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


class Checkout:
    def __init__(self, folder, engine, **settings):
        """Writes `settings` to its `.env`."""
        self.folder, self.engine = folder, engine
        self.project = f"badbatch-test-{secrets.token_hex(4)}"  # never a stack that is in use
        listed = engine.run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT)
        for name in listed.split("\0"):
            if (ROOT / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, folder / name)
        settings |= {
            "COMPOSE_PROJECT_NAME": self.project,
            "COMPOSE_FILE": "docker-compose.yml:tests/containers/compose.test.yml",
        }
        (folder / ".env").write_text("\n".join(f"{k}={v}" for k, v in settings.items()))

    @property
    def settings(self):
        return dict(re.findall(r"^(\w+)=(.*)", (self.folder / ".env").read_text(), re.MULTILINE))

    def make_up(self):
        return self.engine.run("make", "up", cwd=self.folder)

    def attempt(self, *words):
        command = [*compose_command(), "--profile", "gpu", "--profile", "s3", *words]
        return self.engine.attempt(*command, cwd=self.folder)

    def compose(self, *words):
        done = self.attempt(*words)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def execute(self, service, *command):
        return self.engine("exec", self._container(service), *command)

    def inspect(self, service):
        return json.loads(self.engine("inspect", self._container(service)))[0]

    def simulate_the_gpu(self):
        """Builds the GPU worker's image, and lays the simulator over it under the same name."""
        self.compose("build", "gpu-worker")
        image = f"docker.io/library/{self.project}-gpu-worker"
        recipe, context = HERE / "simulated-gpu.Dockerfile", ROOT / "tests/simulator"
        self.engine("build", "--build-arg", f"IMAGE={image}", "-t", image, "-f", recipe, context)

    def remove(self):
        self.compose("down", "--volumes", "--timeout", "5")
        for service in ("api", "worker", "gpu-worker"):
            self.engine.can("rmi", f"{self.project}-{service}")

    def _container(self, service):
        return self.compose("ps", "--quiet", service).strip()
