"""Calls compiled programs. Nothing here imports the compiler."""
