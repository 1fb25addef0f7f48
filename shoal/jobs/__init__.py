"""Batch jobs: files in, a results file out, and a record that lets an interrupted job resume."""

from shoal.jobs.evaluation.truth import Accuracy
from shoal.jobs.job import run_job
from shoal.jobs.preprocess.resize import Fit, Frame
from shoal.jobs.summary import Progress, Summary

__all__ = ["Accuracy", "Fit", "Frame", "Progress", "Summary", "run_job"]
