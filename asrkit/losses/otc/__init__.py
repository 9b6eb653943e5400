"""OTC, and CTC over several pronunciations: the sum over the paths through a graph."""
