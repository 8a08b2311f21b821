"""Pooling, resampling, recurrent layers and losses."""
