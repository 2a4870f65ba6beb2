"""The short-lived processes that decode clients' image files, so that a costly or hostile file can be killed."""
