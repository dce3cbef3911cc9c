"""What a worker's main process does: fan-out, dispatch, supervision, rescue and pruning."""
