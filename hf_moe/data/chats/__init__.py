"""Chats: their messages, and what a chat template makes of them."""
