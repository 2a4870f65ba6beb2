"""What the manual of release 932a6cf shows, which must keep working. Additions are free.

These tests use the public surface alone: `import convserve`, `python -m convserve`, HTTP and the chart's files. So
they also pass when this folder is copied into a checkout of the release. `offered/` lists a release's facts, one a
line. Never record it from a later commit: to pin more, run the tests in such a checkout with RECORD_RELEASE=1,
and keep only the new lines that its manual shows.
"""
