"""Sorting, and what follows from it."""
