# PyPI's torch brings its own CUDA libraries, so a plain Python image trains on a GPU.
# docs/deployment.md shows how to run it under Docker, Apptainer and Pyxis.
FROM python:3.12-slim

COPY . /src
# PyTorch's index of another build of torch, such as cu126 for a V100 or a driver older than 580.
# Only torch's pin applies here, since that index lacks most other packages' versions.
ARG TORCH_INDEX_URL=""
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
        grep '^torch==' /src/scripts/tested-versions.txt > /tmp/torch.txt \
        && pip install --no-cache-dir --index-url "$TORCH_INDEX_URL" --requirement /tmp/torch.txt; \
    fi
# Outside any home, since Apptainer and Pyxis run as you, with your own home mounted.
RUN pip install --no-cache-dir --constraint /src/scripts/tested-versions.txt "/src[features,onnx,parquet,s3]" \
    && useradd --create-home --uid 1000 asrkit \
    && install -d -o asrkit /work

# The first keeps packages in that home from replacing these. The others tell Pyxis to bring the GPUs.
ENV PYTHONNOUSERSITE=1 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 1000
WORKDIR /work
# No entry point: Pyxis skips one by default and Docker does not, so commands would differ.
CMD ["asrkit", "--help"]
