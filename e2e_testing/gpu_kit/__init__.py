"""Builds a folder that checks and times compiled code on a machine with a GPU, but without the compiler."""
