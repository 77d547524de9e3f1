"""Model folders, shapes, memory arithmetic, the tokenizer, loading and attention."""
