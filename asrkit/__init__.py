"""Train, evaluate and run conformer transducer and CTC speech recognisers."""

__version__ = "0.1.0"
