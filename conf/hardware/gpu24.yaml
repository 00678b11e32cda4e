# For target=vllm on a 24 GB card. Nominal figures, not measurements.
name: gpu24
bits: [4, 8, 16]
formats: [int*, BF16, F16]
memory_mb: 21000
bandwidth_gb_s: 900
ns_per_weight: null
