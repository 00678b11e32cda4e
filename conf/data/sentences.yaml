# For text encoders, which give few predictions for a row: many short rows.
samples: 256
length: 64
search_samples: 64
report_samples: 128
