"""For tests of the steps that the server and the CLI call, which `Model` does not show."""


def runner_of(model):
    return model._runner


def classify(model, photos, **asked):
    """Whole results for prepared photos, with the embeddings and heat maps that the server returns on request."""
    runner = runner_of(model)
    return runner.predict_batch(photos, [runner.task.options(**asked)] * len(photos))
