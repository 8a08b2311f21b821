"""Generates text with a file that a generator has saved, without torch or transformers."""
