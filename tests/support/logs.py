"""Every line of a log, whether or not it counts."""

from panoptes.core.records import Failure, ResponseRecord
from panoptes.study.log_reader import Tail


def records_in(logs, log="responses"):
    return Tail(logs.path(log), ResponseRecord).read()


def failures_in(logs):
    return Tail(logs.path("failures"), Failure).read()
