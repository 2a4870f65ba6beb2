"""The machinery that the ONNX and Paddle readers share.

A reader parses its file into a `program.Program`, and supplies a table of converters, one for each operator.
`translate` walks the program, folds constants and calls the converters. They take `operands`, and record ops through
a `builder.Builder`, which tracks the batch axis (`batch`). Finally, `patterns` puts back together the layers that the
exporter split into simpler operators.
"""
