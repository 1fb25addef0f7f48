"""Batch jobs, for `shoal run`. `job` ties the folders together.

Items go from `sources` through `preprocess`, the network and `postprocess` to `sinks`.
What `families` knows of a model and the options decide the two steps around the network.
"""

from shoal.jobs.evaluation.mean_ap import MeanAP
from shoal.jobs.evaluation.truth import Accuracy
from shoal.jobs.job import run_job
from shoal.jobs.preprocess.resize import Fit, Frame
from shoal.jobs.summary import Progress, Summary

__all__ = ["Accuracy", "Fit", "Frame", "MeanAP", "Progress", "Summary", "run_job"]
