"""Works out what an ONNX or Paddle graph does not record: its preprocessing, task, input sizes and labels."""
