"""Training and greedy decoding on a GPU beside the peers. `__main__` states the method."""
