"""Turns instructions and chats into packed tokens with a loss mask."""
