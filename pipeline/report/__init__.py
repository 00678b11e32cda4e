"""What a run shows: the terminal summary, the HTML report, the model card and MLflow."""
