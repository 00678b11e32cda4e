"""Reads what a run left in MLflow."""

from mlflow import MlflowClient

from pipeline.report.tracking import Tracker


def runs_in(store):
    client = MlflowClient(Tracker(store, "bitbudget").uri)
    return client.search_runs([client.get_experiment_by_name("bitbudget").experiment_id])
