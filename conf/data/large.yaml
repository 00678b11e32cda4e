# Four times the text, and tighter margins for a quality limit.
samples: 256
gradient_samples: 64
search_samples: 32
report_samples: 32
