"""Dequantize a GGUF file into a transformers model."""
