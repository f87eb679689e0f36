"""A module or folder for each wire protocol, beside the parts of requests and replies that they share."""
