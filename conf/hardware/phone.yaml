# For target=llamacpp. Nominal figures, not measurements: copy this file and put in your own.
name: phone
bits: [4, 8, 16]
formats: [Q4_*, IQ4_*, Q8_0, F16]
memory_mb: 2000
bandwidth_gb_s: 20
ns_per_weight: {"*4_*": 0.03, Q8_0: 0.04, "*": 0.1}
