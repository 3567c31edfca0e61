"""Checkpoints that other tools quantized.

`detection.py` finds the codes among a source's tensors. Each format has a file, whose `read` joins the codes of one
weight with their scales. Codes must never pass for weights: they are joined with their scales, or they are refused.
"""
