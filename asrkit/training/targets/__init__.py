"""What a run teaches: the tasks that its rows ask for, and the tokenizer of their text."""
