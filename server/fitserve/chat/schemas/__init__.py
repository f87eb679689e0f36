"""Clients' JSON schemas: rewritten for llguidance, and checked against replies.

A client decides how long this takes, so only the grammar helper runs it. The server imports `places` alone.
"""
