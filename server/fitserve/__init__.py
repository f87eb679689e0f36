"""A local inference server on llama.cpp that fits itself to the machine."""
