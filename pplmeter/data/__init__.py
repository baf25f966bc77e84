"""Reading files and datasets, and tokenizing them into documents of token ids."""
