"""What release d3615d1 offered, which must stay. Additions are free.

These tests use the public surface alone: `import convserve`, `python -m convserve`, HTTP and the chart's files.
`offered/` lists the release's facts, one a line. It is never recorded from a later commit: to pin more, copy this
folder into a checkout of the release and run it there with RECORD_RELEASE=1.
"""
