"""Turns a model into a functional graph of ATen ops whose weights are inputs."""

from .capture import Captured, capture
from .model import Model

__all__ = ["Captured", "Model", "capture"]
