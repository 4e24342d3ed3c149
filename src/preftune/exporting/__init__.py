"""Write a run's checkpoint as a Hugging Face folder or a GGUF file, and measure what its precision costs."""
