# Nominal figures, not measurements: copy this file and put in your own.
name: laptop
bits: null # widths that the device runs; null for any
formats: null # globs over scheme names; null for any
memory_mb: 8000 # for all that the runtime holds
bandwidth_gb_s: 50
ns_per_weight: null # arithmetic time by scheme, such as {Q4_*: 0.02, "*": 0.03}
