# The API, or a worker that replays on the CPU.
FROM python:3.11-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# PyTorch has a layer of its own, so that a change to badbatch does not fetch it again.
# Set TORCH_INDEX_URL to PyTorch's CPU index for an image that is several GB smaller.
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX_URL=
RUN pip install "$TORCH" ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"}

# The packages that your models import.
COPY requirements-models.txt /src/
RUN pip install -r /src/requirements-models.txt

WORKDIR /src
COPY pyproject.toml README.md ./
COPY api api
COPY reproducers reproducers
COPY worker worker
RUN pip install ".[server]" \
    && useradd --create-home --uid 1000 badbatch \
    && install -d -o badbatch -m 700 /data

USER badbatch
WORKDIR /home/badbatch
EXPOSE 8000
ENTRYPOINT ["badbatch"]
CMD ["serve", "--host", "0.0.0.0", "--data", "/data"]
