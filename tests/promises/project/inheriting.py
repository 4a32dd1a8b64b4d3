"""Tasks of a user's own, on a built-in file. Stored runs hash this file, so it stays as it is."""

from expt.tasks import Classification


class Passing(Classification):
    def __init__(self, **arguments):
        super().__init__(**arguments)


class Naming(Classification):
    def __init__(self, label_smoothing, class_weights, ignore_index, topk, report):
        super().__init__(label_smoothing=label_smoothing, topk=topk, report=report)
