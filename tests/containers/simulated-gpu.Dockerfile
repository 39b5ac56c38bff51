# The GPU worker's image, with the simulator in place of a driver. Its context is tests/simulator.
ARG IMAGE
FROM ${IMAGE}
USER root
COPY . /simulator
RUN python /simulator/install.py
USER badbatch
