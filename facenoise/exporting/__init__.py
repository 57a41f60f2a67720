"""Writes a backbone as an ONNX file, in fp32, fp16 or int8."""
