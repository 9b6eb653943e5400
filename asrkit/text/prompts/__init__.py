"""Task prompts: from a row's fields to the tokens that tell a model what to write."""
