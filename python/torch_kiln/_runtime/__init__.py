"""Calls, saves and loads compiled programs. Nothing here imports torch or the compiler."""
