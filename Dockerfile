# A worker that replays on the CPU, and can serve the API too. `--target api` builds the API alone.

# A bundle may hold bytecode, so match the Python that you train with.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN python -m venv /opt/venv \
    && useradd --create-home --uid 1000 badbatch \
    && install -d -o badbatch -m 700 /data
WORKDIR /src
EXPOSE 8000
ENTRYPOINT ["badbatch"]


# The API never loads a bundle, so it has no torch.
FROM base AS api
COPY pyproject.toml ./
COPY scripts/requirements.py scripts/
RUN pip install "tomli; python_version < '3.11'" \
    && python scripts/requirements.py --without torch >requirements.txt \
    && pip install -r requirements.txt
COPY . ./
RUN pip install --no-deps .

USER badbatch
WORKDIR /home/badbatch
CMD ["serve", "--host", "0.0.0.0", "--data", "/data", "--workers", "0"]


FROM base AS worker
# Match the version that you train with. PyTorch's CPU index gives an image several GB smaller.
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX_URL=
RUN pip install "$TORCH" ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"}

# Inductor and Triton compile while a model runs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# The packages that your models import.
COPY requirements-models.txt ./
COPY scripts/install-beside-torch.sh scripts/
RUN sh scripts/install-beside-torch.sh -r requirements-models.txt

COPY . ./
RUN sh scripts/install-beside-torch.sh ".[server]"

USER badbatch
WORKDIR /home/badbatch
CMD ["serve", "--host", "0.0.0.0", "--data", "/data"]
