"""What every layer stands on: errors, files, the console, sizes, Placement and Note."""
