"""Learns a model's reply format from how its template renders chats with marked words."""
