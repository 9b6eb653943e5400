"""The callbacks of `asrkit.train`."""
