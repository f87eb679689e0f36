"""Tokenizes with the `tokenizers` library, where llama.cpp's ids would not be the publisher's."""
