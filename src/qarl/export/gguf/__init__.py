"""The GGUF format of llama.cpp, holding our own codes and scales."""
