"""Reads an ONNX model, and maps its operators and their attributes onto those of `graph`."""
