# @package _global_
# No recipe, and no defaults that follow the corpus: the values in configs/, as they stand.
