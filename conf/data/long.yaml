# As many tokens as by default, in rows of 2,048.
samples: 16
length: 2048
gradient_samples: 4
search_samples: 2
report_samples: 2
