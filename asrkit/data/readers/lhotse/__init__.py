"""The parts of the readers of lhotse's data: stored features, composed cuts, Shar and YAML."""
