"""What every other layer shares: trees of arrays, spaces, seeds, schedules, files and errors."""
