"""The first process: it starts the front ends and the engines, loads models, replaces what dies and shuts down."""
