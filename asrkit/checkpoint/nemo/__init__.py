"""NeMo's `.nemo` files, read and written without NeMo."""
