# PyPI's torch brings its own CUDA libraries, so a plain Python image trains on a GPU:
#   docker build -t asrkit .
#   docker run --gpus all --shm-size 2g --user "$(id -u)" -v "$PWD:/work" asrkit demo
FROM python:3.12-slim

COPY . /src
RUN pip install --no-cache-dir --constraint /src/scripts/tested-versions.txt /src

RUN useradd --create-home asrkit && install -d -o asrkit /work
USER asrkit
WORKDIR /work
ENTRYPOINT ["asrkit"]
CMD ["--help"]
