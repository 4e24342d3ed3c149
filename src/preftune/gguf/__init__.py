"""GGUF. `programs.py` runs llama.cpp's own converter and server, and `modelfile.py` writes the template for Ollama."""
