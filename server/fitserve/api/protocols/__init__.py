"""A module or folder for each wire protocol."""
