"""Checkpoints: nested state in one safetensors file, with no pickle."""
