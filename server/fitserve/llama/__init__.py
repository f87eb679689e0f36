"""The only importer of llama_cpp and ctypes."""
