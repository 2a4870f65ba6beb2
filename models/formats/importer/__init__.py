"""What the readers of exported files share.

A reader parses its file into a `program.Program` and brings a table of converters. `translate` walks the
program, folding constants and calling converters, which take `operands` and record ops through a
`builder.Builder`, which follows the batch with `batch`. `patterns` then restores the layers
that the exporter spelled out.
"""
