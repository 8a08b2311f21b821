"""Runs code on CUDA and Vulkan, whose memory is not the host's."""
