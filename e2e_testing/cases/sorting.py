"""Sorting, scans and scatters."""
