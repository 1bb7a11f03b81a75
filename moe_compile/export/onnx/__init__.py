"""The ONNX target: lowers a layer to standard-domain nodes."""
