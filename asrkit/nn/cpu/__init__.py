"""The encoder's fast paths for inference on a CPU. Tests hold each equal to a plain one."""
