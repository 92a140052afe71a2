# From the top of the repository:  docker build -f deploy/Dockerfile -t radixkv:0.1.0 .
# SGLang compiles kernels as it starts, so the image needs CUDA's compiler.
# CUDA 13 needs NVIDIA driver 580 or later on the host.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends libnuma1 libssl-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 radixkv \
    && python3 -m venv /opt/radixkv
ENV PATH=/opt/radixkv/bin:$PATH

COPY pyproject.toml README.md LICENSE /src/
COPY radixkv /src/radixkv
COPY patches /src/patches
RUN pip install --no-cache-dir /src

USER 10001
WORKDIR /home/radixkv
EXPOSE 30000
CMD ["python", "-m", "radixkv.launch", "/etc/radixkv/settings.yaml"]
