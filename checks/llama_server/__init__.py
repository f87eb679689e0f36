"""llama.cpp's own server tests, run against fitserve on small models: `python -m checks.llama_server`."""
