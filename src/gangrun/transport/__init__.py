"""Talking to the server and to checkpoint stores, for clients and agents alike."""
