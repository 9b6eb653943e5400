"""Write `.nemo` files: edited copies of the reference ones, and any model of ours."""

import io
import tarfile

import torch
import yaml

from asrkit.checkpoint.nemo.weights import nemo_name, stored_weights


class NemoFile:
    def __init__(self, path):
        with tarfile.open(path) as tar:
            self.members = {m.name: tar.extractfile(m).read() for m in tar if m.isfile()}
        self.config = yaml.safe_load(self.members.pop("./model_config.yaml"))
        weights = io.BytesIO(self.members.pop("./model_weights.ckpt"))
        self.weights = torch.load(weights, weights_only=True)

    def set(self, key, value):
        *path, name = key.split(".")
        section = self.config
        for part in path:
            section = section[part]
        section[name] = value
        return self

    def take_weights_of(self, model, config):
        self.weights = stored_weights(model.state_dict(), config, nemo_name)

    def write(self, path, mode="w"):
        torch.save(self.weights, weights := io.BytesIO())
        own = {
            "./model_config.yaml": yaml.safe_dump(self.config, sort_keys=False).encode(),
            "./model_weights.ckpt": weights.getvalue(),
        }
        with tarfile.open(path, mode) as tar:
            for name, content in (own | self.members).items():
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return path
