"""`pcgmlm export`: a folder that opens with transformers alone, or with ONNX Runtime."""
