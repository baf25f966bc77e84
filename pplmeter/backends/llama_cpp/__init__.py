"""Run a GGUF on llama.cpp's own server, with its kernels, KV cache and tokenizer."""
