"""The model's tokenizer, for text and for grammars."""
