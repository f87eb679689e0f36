"""The native libraries, with each function that we call declared once."""
