"""Ways to run the stages of a student and its teacher: in PyTorch, or as ONNX graphs."""
