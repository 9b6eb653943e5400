"""Models as configs and as files. `load.py` lists the formats, each of which is one module."""
