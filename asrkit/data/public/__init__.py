"""Public corpora: from a download, or a folder already there, to NeMo manifests."""
